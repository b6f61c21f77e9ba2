"""`task=score`."""

import csv
import json
import re
import subprocess
import sys

import pytest
from sacrebleu.metrics import BLEU, CHRF

from specdec.errors import SpecDecError
from tests.commands import read
from tests.evaluation.configs import run_directly
from tests.runs import ROOT

REFERENCES = ["Die Brücke wird am Montag wieder geöffnet.", "Ja, gern.", "Ein Hund läuft über die grüne Wiese."]
OUTPUTS = ["Die Brücke wird am Freitag wieder geöffnet.", "", "Ein Hund rennt über die grüne Wiese."]


@pytest.fixture
def scoring(tmp_path, monkeypatch):
    """Writes a test set and a file of outputs, and gives the arguments that score it."""
    monkeypatch.chdir(tmp_path)

    def write(outputs, references=REFERENCES, language="de", file="outputs.txt"):
        records = (json.dumps({"en": "text", language: reference}) for reference in references)
        (tmp_path / "test.jsonl").write_text("\n".join(records))
        (tmp_path / file).write_bytes(outputs if isinstance(outputs, bytes) else "\n".join(outputs).encode())
        data = ["data.root=.", "data.test=test.jsonl", f"data.target={language}"]
        return ["task=score", f"input={file}", *data, "output_dir=."]

    return write


def figures(folder):
    return read(folder / "report.json")["systems"]["input"]


@pytest.mark.slow
def test_a_file_is_scored_without_pytorch(scoring, tmp_path):
    program = (
        f"import sys; sys.path[0] = {str(ROOT)!r}; import specdec.cli as c; c.main(); print('torch' in sys.modules)"
    )
    metrics = "evaluation.metrics=[bleu,{_target_:sacrebleu.metrics.CHRF,word_order:2}]"
    stdout = subprocess.check_output([sys.executable, "-c", program, *scoring(OUTPUTS), metrics], encoding="utf-8")
    assert stdout.endswith("False\n")
    [row] = csv.DictReader((tmp_path / "report.csv").read_text(encoding="utf-8").splitlines())
    for name, title, metric in (("bleu", "BLEU", BLEU()), ("chrf", "chrF", CHRF(word_order=2))):
        assert figures(tmp_path)[name] == float(row[title]) == metric.corpus_score(OUTPUTS, [REFERENCES]).score
        assert str(metric.get_signature()) in stdout and figures(tmp_path)[f"{name}_ci"] > 0
    assert set(read(tmp_path / "report.json")["files"]) == {"outputs.txt", "test.jsonl"}


def test_the_target_language_chooses_the_tokenizer(scoring, tmp_path):
    outputs, references = ["GPU kernels 很快"], ["GPU kernels 很慢"]  # too little Chinese for the script to tell
    for language, more, tokenizer in [
        ("zh_CN", [], "zh"),
        ("answer", ["evaluation.language=zho_Hans"], "zh"),
        ("zh", ["evaluation.tokenize=char"], "char"),
    ]:
        run_directly(*scoring(outputs, references, language), *more)
        assert figures(tmp_path)["bleu"] == BLEU(tokenize=tokenizer).corpus_score(outputs, [references]).score > 0
        assert "bleu_tokenised" not in figures(tmp_path)  # Moses would take a sentence for a word


def test_an_example_may_have_several_references(scoring, tmp_path):
    run_directly(*scoring([OUTPUTS[0], REFERENCES[2]], [[REFERENCES[0], OUTPUTS[0]], REFERENCES[2:]]))
    assert [figures(tmp_path)[name] for name in ("bleu", "bleu_compound_split")] == pytest.approx([100, 100])
    assert "nrefs:var" in read(tmp_path / "report.json")["signature"]


@pytest.mark.parametrize(
    ("content", "more", "count"),
    [
        (("\ufeff" + "\r\n".join(OUTPUTS) + "\r\n\r\n").encode(), [], 3),
        ("\n".join(OUTPUTS).encode("cp1252"), ["data.encoding=cp1252", "data.limit=9"], 3),
        (OUTPUTS, ["data.limit=1"], 1),
        (OUTPUTS[:1], ["data.limit=1"], 1),
    ],
)
def test_outputs_as_people_save_them_are_scored_alike(content, more, count, scoring, tmp_path):
    run_directly(*scoring(content), *more)
    assert figures(tmp_path)["bleu"] == BLEU().corpus_score(OUTPUTS[:count], [REFERENCES[:count]]).score


@pytest.mark.parametrize(
    ("outputs", "typed", "advice"),
    [
        (OUTPUTS[::2], "", "has 2 lines, and there are 3 examples"),
        ([*OUTPUTS, "more"], "", "has 4 lines"),
        ([json.dumps({"de": text}) for text in OUTPUTS], "", "JSON records or columns"),
        ([f"H-{n}\t-0.5\t{text}" for n, text in enumerate(OUTPUTS)], "", "JSON records or columns"),
        (OUTPUTS, "data.encoding=cp1252", "outputs.txt is in UTF-8"),
        (OUTPUTS, "input=null", "Set input"),
        (OUTPUTS, "input=absent.txt", "Cannot read absent.txt"),
        (OUTPUTS, "evaluation.metric=none", "needs a metric"),
        (OUTPUTS, "evaluation.metrics=[chrff]", "Did you mean 'chrf'?"),
        (OUTPUTS, "evaluation.metrics=[{order: 2}]", "`_target_`"),
        (OUTPUTS, "evaluation.tokenize=int", "Did you mean 'intl'?"),
        (OUTPUTS, "data.test=[test.jsonl,other.jsonl]", "one test set"),
    ],
)
def test_what_cannot_be_scored_is_refused(outputs, typed, advice, scoring, tmp_path):
    with pytest.raises(SpecDecError, match=re.escape(advice)):
        run_directly(*scoring(outputs), *filter(None, [typed]))
    assert not (tmp_path / "report.json").exists()


def test_outputs_may_be_json_where_the_references_are(scoring, tmp_path):
    texts = [json.dumps({"de": text}) for text in REFERENCES]
    run_directly(*scoring(texts, texts))
    assert figures(tmp_path)["bleu"] == pytest.approx(100)


def test_the_outputs_are_never_written_over(scoring, tmp_path):
    with pytest.raises(SpecDecError, match="would write over it"):
        run_directly(*scoring(OUTPUTS, file="report.csv"))
    assert (tmp_path / "report.csv").read_text(encoding="utf-8").split("\n") == OUTPUTS


def longest(outputs, references, times=1):
    return times * max(map(len, outputs))


def test_a_plain_function_is_a_metric(scoring, tmp_path):
    run_directly(*scoring(OUTPUTS), f"evaluation.metrics=[{{_target_: {__name__}.longest, times: 2}}]")
    assert figures(tmp_path)["longest"] == 2 * len(OUTPUTS[0])
