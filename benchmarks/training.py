"""Target tokens a second of both LightningModules on the Multi30k recipes, and their share of the CPU's peak."""

import sys
import tempfile
import time
from contextlib import suppress
from typing import Any
from unittest import mock

import torch
from lightning import Callback, Trainer
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.limits import peak_flops
from specdec import cli
from specdec.evaluation.reports.tables import print_table
from specdec.tasks import train

_WARM_UP, _TIMED, _COUNTED = 100, 60, 8  # updates


class Meter(Callback):
    """Times some updates, then counts the arithmetic of others, since counting is slow."""

    def __init__(self) -> None:
        self.counter = FlopCounterMode(display=False)
        # Only the total is wanted, and tracking modules fails in the glancing pass, which has no gradients.
        self.counter.mod_tracker = mock.MagicMock(parents={"Global"})
        self.tokens = self.real = self.padded = 0
        self.seconds = 0.0

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx == _WARM_UP:
            self.seconds, self.precision = -time.perf_counter(), trainer.precision
        if _WARM_UP <= batch_idx < _WARM_UP + _TIMED:
            self.tokens += int(batch["target_lengths"].sum())
            self.real += int(batch["target_lengths"].sum()) + sum(batch["source_lengths"])
            self.padded += batch["source"].numel() + batch["target"].numel()
        elif batch_idx == _WARM_UP + _TIMED:
            self.seconds += time.perf_counter()
            self.counter.__enter__()
        elif batch_idx == _WARM_UP + _TIMED + _COUNTED:
            self.counter.__exit__(None, None, None)
            raise StopMeasuring


class StopMeasuring(BaseException):
    """Not an `Exception`, which Hydra would report as a failed job."""


def measure(stage: str) -> list[str]:
    meter, fit = Meter(), train.fit

    def metered(trainer: Any, *rest: Any) -> None:
        trainer.callbacks.append(meter)
        fit(trainer, *rest)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(train, "fit", metered):
        arguments = [f"experiment=multi30k_ende_{stage}", f"output_dir={folder}", "checkpoint_every=1000"]
        with mock.patch.object(sys, "argv", [*sys.argv, *arguments]), suppress(StopMeasuring):
            cli.main()
    flops = meter.counter.get_total_flops() / _COUNTED * _TIMED / meter.seconds
    peak = peak_flops(torch.bfloat16 if "bf16" in meter.precision else torch.float32)
    speeds = [f"{figure:,.0f}" for figure in (meter.tokens / meter.seconds, flops / 1e9, peak / 1e9)]
    return [stage, meter.precision, *speeds, f"{flops / peak:.0%}", f"{1 - meter.real / meter.padded:.1%}"]


if __name__ == "__main__":
    rows = [measure(stage) for stage in ("verifier", "drafter")]
    print_table(["module", "precision", "target tokens/s", "GFLOP/s", "peak", "share", "padding"], rows)
