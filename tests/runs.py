"""Running the command line, here or in another process, and reading what a training run leaves."""

import csv
import os
import subprocess
import sys
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from specdec import cli

ROOT = Path(__file__).resolve().parents[1]
# The paper's recipes, shrunk. They have dropout, accumulation of two batches, and checkpoint selection.
VERIFIER = ("experiment=wmt14_ende_verifier", "debug=smoke", "trainer.precision=32", "threads=1")
DRAFTER = ("experiment=wmt14_ende_drafter", *VERIFIER[1:])
# Just enough training for the output to depend on the source.
LEARNING = ("trainer.max_steps=40", "trainer.val_check_interval=40")
LEARNING += ("optimisation.optimiser=muon", "optimisation.learning_rate=2e-2")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def run(folder, *arguments):
    with chdir(folder), patch.object(sys, "argv", ["run.py", *arguments]), patch.dict(os.environ, LOOPBACK):
        cli.main()


def refusal(folder, *arguments):
    """The message with which the command fails."""
    try:
        run(folder, *arguments)
    except SystemExit as stop:
        return stop.code
    raise AssertionError("The command succeeded.")


@contextmanager
def started(folder, *arguments, before=(), **environment):
    """`python *arguments`, which does not outlive the block."""
    environment = {**os.environ, **LOOPBACK, "PYTHONPATH": str(ROOT), **environment}
    with subprocess.Popen(
        [*before, sys.executable, *arguments], cwd=folder, env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def ended(process):
    """Its exit status and standard error, which stays open for as long as any process that it started lives."""
    errors = process.communicate(timeout=240)[1]
    return process.returncode, errors


def checkpoint(output_dir):
    return torch.load(output_dir / "last.ckpt", weights_only=True)


def first_gradient(output_dir):
    """After one update, Adam's first moment is a tenth of the gradient."""
    [optimiser] = checkpoint(output_dir)["optimizer_states"]
    return 10 * torch.cat([state["exp_avg"].flatten() for state in optimiser["state"].values()])


def logged(output_dir, name):
    """The values of one metric, by step, over all starts of a run."""
    values = {}
    for file in sorted(output_dir.glob("logs/*/metrics.csv")):
        with file.open() as rows:
            values |= {int(row["step"]): float(row[name]) for row in csv.DictReader(rows) if row.get(name)}
    return values


def assert_close_training(output_dir, other):
    """Ranks add their gradients up in another order, so there is rounding."""
    for name in ("train/loss", "train/gradient_norm", "valid/tokens_per_round"):
        assert logged(output_dir, name) == pytest.approx(logged(other, name), rel=1e-4)
    ours, theirs = (checkpoint(folder)["state_dict"] for folder in (output_dir, other))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)


def assert_same_training(output_dir, other):
    """The last weights, the model and the kept checkpoints are equal, bit for bit."""
    torch.testing.assert_close(checkpoint(output_dir)["state_dict"], checkpoint(other)["state_dict"], rtol=0, atol=0)
    ours, theirs = (
        {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*.safetensors")}
        for folder in (output_dir, other)
    )
    assert Path("model/model.safetensors") in ours and ours == theirs
