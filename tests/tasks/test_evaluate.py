import csv
import shutil

import pytest
import sacrebleu

import specdec
from tests.commands import EXAMPLES, SETTINGS, on_pair, pair, read, run, succeed

SYSTEMS = ["greedy", "beam", "specdec", "specdec_relaxed", "drafter_only"]
TIMED = ("ms_per_example", "ms_per_token", "speed_up_vs_greedy", "speed_up_vs_beam")


def lines(file):
    return file.read_text(encoding="utf-8").splitlines()


def untimed(folder):
    """All that an evaluation has written that does not depend on the clock."""
    report = read(folder / "report.json")
    systems = {name: {k: v for k, v in own.items() if k not in TIMED} for name, own in report["systems"].items()}
    return report["examples"], systems, report["drafting"], {name: lines(folder / f"{name}.txt") for name in systems}


def test_the_report_holds_each_systems_figures_and_what_lies_behind_them(capsys, tmp_path):
    succeed(capsys, *on_pair(tmp_path))
    report = read(tmp_path / "report.json")
    assert (report["format_version"], report["examples"], list(report["systems"])) == (1, EXAMPLES, SYSTEMS)
    assert {"settings", "files", "hardware", "versions", "commit"} <= report.keys()
    assert set(report["files"]) == {str(pair() / "test.src"), str(pair() / "test.tgt")}
    assert report["settings"]["decoding"]["specdec_relaxed"]["beta"] == 5
    assert {own["batch_size"] for own in report["settings"]["decoding"].values()} == {1}

    references = lines(pair() / "test.tgt")
    for name, figures in report["systems"].items():
        outputs = lines(tmp_path / f"{name}.txt")
        assert figures["ms_per_example"] > 0 and 0 <= figures["same_as_greedy"] <= 1
        assert figures["bleu"] == pytest.approx(sacrebleu.corpus_bleu(outputs, [references]).score)
        assert figures["bleu_vs_greedy"] == pytest.approx(figures["bleu"])  # these references are greedy's
        assert "bleu_compound_split" in figures and ("p_value_vs_beam" in figures) == (name != "beam")
        assert sum(report["time_shares"]["systems"][name].values()) == pytest.approx(1)
    assert report["systems"]["specdec"]["same_as_greedy"] == report["systems"]["greedy"]["tokens_per_round"] == 1
    [logged] = csv.DictReader(lines(next(tmp_path.glob("logs/*/metrics.csv"))))
    assert float(logged["beam/bleu"]) == pytest.approx(report["systems"]["beam"]["bleu"])


def test_outputs_and_counts_are_those_of_generate_in_the_order_of_the_input(capsys, tmp_path):
    succeed(capsys, *on_pair(tmp_path), "evaluation.beta=3", "evaluation.tau=2", "decoding.batch_size=3")
    decoder, sources = specdec.load(pair() / "verifier", pair() / "drafter"), lines(pair() / "test.src")
    expected = decoder.generate(sources, block_size=5, beta=3, tau=2.0, **SETTINGS)
    assert lines(tmp_path / "specdec_relaxed.txt") == [output.text for output in expected]
    figures = read(tmp_path / "report.json")["systems"]["specdec_relaxed"]
    assert figures["tokens_per_round"] == sum(len(out.token_ids) for out in expected) / sum(o.rounds for o in expected)
    same = [
        one.token_ids == two.token_ids for one, two in zip(expected, decoder.generate(sources, **SETTINGS), strict=True)
    ]
    assert figures["same_as_greedy"] == sum(same) / EXAMPLES < 1


@pytest.mark.parametrize(("ranks", "examples"), [(2, EXAMPLES), (3, EXAMPLES), (3, 2), (2, 1)])
def test_several_ranks_give_the_outputs_order_and_scores_of_one(ranks, examples, capfd, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    succeed(capfd, *on_pair(tmp_path / "one"), f"data.limit={examples}")
    stdout = succeed(capfd, *on_pair(tmp_path / "many"), f"data.limit={examples}", f"trainer.devices={ranks}").stdout
    assert untimed(tmp_path / "many") == untimed(tmp_path / "one")
    assert stdout.count("SpecDec strict") == 1 and f"{examples} examples on {ranks} ranks" in stdout


def test_the_papers_scores_are_printed_when_asked_and_labelled_apart(capsys, tmp_path):
    assert "compound" not in succeed(capsys, *on_pair(tmp_path), "data.limit=2").stdout
    stdout = succeed(capsys, *on_pair(tmp_path), "data.limit=2", "evaluation.all_scores=true").stdout
    assert "split BLEU" in stdout and "not comparable with sacreBLEU" in stdout and "paired bootstrap" in stdout


def test_summaries_are_scored_by_rouge(capsys, tmp_path):
    succeed(capsys, *on_pair(tmp_path), "evaluation.metric=rouge", "drafter.path=copy")
    systems = read(tmp_path / "report.json")["systems"]
    assert list(systems) == SYSTEMS[:4] and "bleu" not in systems["specdec"]
    assert [systems["specdec"][name] for name in ("rouge1", "rougeL", "rougeLsum")] == [100] * 3
    assert systems["specdec"]["rouge2"] > systems["beam"]["rouge2"]


def test_text_with_no_references_is_timed_and_not_scored(capsys, tmp_path):
    succeed(capsys, *on_pair(tmp_path), f"input={pair()}/test.src", "data.limit=3", "evaluation.systems=[specdec]")
    report = read(tmp_path / "report.json")
    assert (report["examples"], list(report["systems"])) == (3, ["greedy", "specdec"])
    assert "bleu" not in report["systems"]["specdec"] and (tmp_path / "report.html").exists()


def test_with_no_metric_the_table_shows_the_time_a_token(capsys, tmp_path):
    ran = succeed(capsys, *on_pair(tmp_path), "evaluation.metric=none", f"drafter.path={pair()}/drafter+copy")
    report = read(tmp_path / "report.json")
    strict = report["systems"]["specdec"]
    assert strict["ms_per_token"] * strict["tokens"] == pytest.approx(strict["ms_per_example"] * EXAMPLES)
    assert "ms a " in ran.stdout and "BLEU" not in ran.stdout and "cannot decode alone" in ran.stderr
    assert report["time_shares"]["systems"]["specdec"]["draft"] > 0


def test_an_input_is_never_written_over(capsys, tmp_path):
    source = shutil.copy(pair() / "test.src", tmp_path / "greedy.txt")
    assert "would write over it" in run(capsys, *on_pair(tmp_path), f"input={source}").error
    assert lines(source) == lines(pair() / "test.src")


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("evaluation.systems=[gredy]", "Did you mean 'greedy'?"),
        ("evaluation.metric=blue", "Did you mean 'bleu'?"),
        ("evaluation.split=dev", "Unknown split"),
        ("evaluation.beta=0", "at least 1"),
        ("evaluation.traces=-1", "at least 0"),
        ("decoding.beta=3", "Set evaluation.beta"),
        ("data.limit=0", "at least 1"),
        ("output_dir=/dev/null/x", "Cannot write"),
        ("task=tune tuning.budget=-1", "at least 0"),
        ("task=tune tuning.baseline=beem", "Did you mean 'beam'?"),
        ("task=tune tuning.betas=[1]", "at least 2"),
        ("task=tune drafter.path=none", "Set drafter.path"),
        ("task=tune input=text.txt", "needs references"),
        ("task=analyse analysis.kind=memry", "Did you mean 'memory'?"),
        ("task=analyse analysis.batch_sizes=[]", "must list numbers"),
    ],
)
def test_bad_settings_are_refused_before_the_models_load(typed, advice, capsys, tmp_path):
    stdout, stderr, error = run(capsys, *on_pair(tmp_path), *typed.split())
    assert advice in error and "Loaded" not in stderr and stdout == ""
