"""The metric and the rule in examples/, run as their docstrings say but on the tests' own pair of models."""

from types import SimpleNamespace

import pytest
import torch

from examples.min_p import MinP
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


def test_a_new_rule(capsys, tmp_path):
    report = evaluated("min_p", capsys, tmp_path)
    strict, own = (report["systems"][name] for name in ("specdec", "min_p"))
    assert own["tokens_per_round"] > strict["tokens_per_round"] and own["same_as_greedy"] < strict["same_as_greedy"]
    assert report["settings"]["decoding"]["min_p"]["rule"] == "examples.min_p.MinP" and "min_p" in report["drafting"]

    logits, block = torch.tensor([[[0.5, 0.2, 0.1], [0.1, 0.6, 0.3], [0.1, 0.2, 0.7]]]).log(), torch.tensor([[1, 0]])
    passes, best = MinP(0.3).verify(logits, SimpleNamespace(tokens=block))
    assert (passes.tolist(), best.tolist()) == ([[True, False]], [[0, 1, 2]])
