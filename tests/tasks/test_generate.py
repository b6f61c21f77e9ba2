import subprocess
import sys

import pytest

import specdec
from specdec.data.resumable import ResumableOutput
from specdec.tasks import generate
from tests import commands

LINES = ["the dog sees a bird", "", "a child", "   ", "a red boat follows the old cook"] * 3


def arguments(*more):
    models = [f"{role}.path={commands.pair() / role}" for role in ("verifier", "drafter")]
    return ["task=generate", *models, "decoding.max_new_tokens=12", *more]


@pytest.fixture(scope="module")
def expected():
    results = specdec.load(commands.pair() / "verifier").generate(LINES, **commands.SETTINGS)
    return "".join(f"{result.text if line.strip() else ''}\n" for line, result in zip(LINES, results, strict=True))


@pytest.fixture
def files(tmp_path):
    source, target = tmp_path / "quellen (ä).txt", tmp_path / "out.txt"
    source.write_text("\n".join(LINES))
    return source, target, [f"input={source}", f"output={target}"]


@pytest.fixture
def interrupt(monkeypatch, capsys):
    """Run until the third window of two lines is about to be written."""

    def run(*given):
        append = ResumableOutput.append

        def until_four(self, text):
            if self.partial.read_bytes().count(b"\n") == 4:
                raise KeyboardInterrupt
            append(self, text)

        with monkeypatch.context() as patch:
            patch.setattr(generate, "_BATCHES_A_WINDOW", 1)
            patch.setattr(ResumableOutput, "append", until_four)
            assert commands.run(capsys, *arguments(*given, "decoding.batch_size=2")).error == "130"

    return run


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_each_line_gets_one_line_and_a_blank_one_an_empty_one(capsys, files, expected, encoding, ending):
    source, _, _ = files
    source.write_bytes(ending.join(LINES).encode(encoding))
    assert commands.succeed(capsys, *arguments(f"input={source}")).stdout == expected


def test_an_interrupted_run_goes_on_where_it_stopped(capsys, files, expected, interrupt):
    _, target, both = files
    interrupt(*both)
    assert not target.exists()
    with target.with_suffix(".txt.partial").open("a") as partial:
        partial.write("half a li")
    assert "after line 4" in commands.succeed(capsys, *arguments(*both)).stderr
    assert target.read_text() == expected
    assert len(list(target.parent.iterdir())) == 2


def test_a_resumed_sample_is_the_one_that_was_never_stopped(capsys, files, interrupt):
    source, target, both = files
    sampling = ["decoding.do_sample=true", "decoding.seed=5"]
    whole = commands.succeed(capsys, *arguments(f"input={source}", *sampling)).stdout
    interrupt(*both, *sampling)
    commands.succeed(capsys, *arguments(*both, *sampling))
    assert target.read_text() == whole


def test_other_settings_neither_resume_nor_overwrite(capsys, files, interrupt):
    _, target, both = files
    interrupt(*both)
    assert "decoding.num_beams" in commands.run(capsys, *arguments(*both, "decoding.num_beams=2")).error
    assert target.with_suffix(".txt.partial").read_text().count("\n") == 4


def test_a_line_that_is_too_long_is_named_before_any_is_decoded(capsys, files):
    source, target, both = files
    source.write_text("a dog\n" * 999 + "dog " * 200)
    assert "line 1000" in commands.run(capsys, *arguments(*both)).error
    assert list(target.parent.iterdir()) == [source]


def test_the_input_is_never_overwritten(capsys, files):
    source, _, _ = files
    assert "both" in commands.run(capsys, *arguments(f"input={source}", f"output={source}")).error
    assert source.read_text() == "\n".join(LINES)


def test_a_trace_goes_to_standard_error(capsys, files, expected):
    ran = commands.succeed(capsys, *arguments(f"input={files[0]}", "trace=true"))
    assert ran.stdout == expected and LINES[0] in ran.stderr


def test_a_pipe_is_answered_line_by_line(expected):
    command = [sys.executable, "-c", "from specdec.cli import main; main()", *arguments()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as process:
        for line, answer in zip(LINES[:3], expected.splitlines(keepends=True), strict=False):
            print(line, file=process.stdin, flush=True)
            assert process.stdout.readline() == answer
    assert process.returncode == 0
