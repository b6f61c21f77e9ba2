"""The metric and the rule in examples/, run as their docstrings say but on the tests' own pair of models."""

import pytest

from examples.repetition import Repetition
from tests.commands import on_pair, read, succeed
from tests.runs import ROOT


def evaluated(name, capsys, folder, *more):
    assert len((ROOT / "examples" / f"{name}.py").read_text(encoding="utf-8").splitlines()) < 40
    _, *models = on_pair(folder)
    succeed(capsys, f"--config-dir={ROOT}/examples/conf", f"experiment={name}", *models, "data.limit=4", *more)
    return read(folder / "report.json")


def test_a_new_metric(capsys, tmp_path):
    assert Repetition(2)(["a b a b a", "a"], []) == [50, 0]
    report = evaluated("repetition", capsys, tmp_path, "evaluation.systems=[beam]")
    outputs = (tmp_path / "beam.txt").read_text(encoding="utf-8").splitlines()
    assert report["systems"]["beam"]["repetition"] == pytest.approx(sum(Repetition(1)(outputs, [])) / 4)
    assert "repetition_p_vs_greedy" in report["systems"]["beam"]
    assert report["signatures"]["repetition"] == "repetition of 1-grams of words"
