"""The parts and their time limits, and how a part's process starts. Nothing here imports PyTorch beforehand."""

import faulthandler
import importlib
import os
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple


class Part(NamedTuple):
    module: str  # it has `run(harness, *arguments)`
    seconds: int
    arguments: tuple[str, ...] = ()


PARTS = {  # 510 seconds in all
    "machine": Part("machine", 45),  # the first import of PyTorch may come from a cold disk
    "agreement": Part("agreement", 105),
    "learning": Part("learning", 75),
    "transformer-base": Part("rounds", 75, ("transformer-base",)),
    "training": Part("throughput", 70),
    "t5-base": Part("rounds", 70, ("t5-base",)),
    "bart-large": Part("rounds", 70, ("bart-large",)),
}


def run_part(name: str, device: str, tiny: bool, deadline: float, log: Path, rows: Connection) -> None:
    with log.open("wb") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    faulthandler.enable()
    from benchmarks.gpu_check.harness import opened

    part = PARTS[name]
    with opened(device, tiny, deadline, rows.send) as harness:
        importlib.import_module(f"{__package__}.{part.module}").run(harness, *part.arguments)
