"""The checkpoints with the best validation scores, kept as model folders, and the mean of their weights."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning import Callback, LightningModule, Trainer

from specdec.models.io.checkpoint import Checkpoint
from specdec.models.io.folder import FORMAT_VERSION, read_folder
from specdec.storage.records import read_record


class Kept(NamedTuple):
    folder: Path
    provenance: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Kept":
        return cls(folder, read_record(folder / "config.json", FORMAT_VERSION, with_files=False)["provenance"])

    def merit(self) -> tuple[float, int]:
        """Of two with one score, the later is the better."""
        return self.provenance[self.provenance["criterion"]], self.provenance["updates"]


def ranked(folder: Path) -> list[Kept]:
    """The checkpoints in `folder`, best first."""
    return sorted(map(Kept.read, folder.glob("update-*")), key=Kept.merit, reverse=True)


class KeepBest(Callback):
    """The folders on disk are all its state, so a resumed run that repeats a validation ends with the same ones."""

    def __init__(self, folder: Path, count: int, write: Callable[[Path], None]) -> None:
        self.folder, self.count, self.write = folder, count, write

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.is_global_zero and not trainer.sanity_checking:
            self.write(self.folder / f"update-{trainer.global_step:07d}")
            for worse in ranked(self.folder)[self.count :]:
                # Renamed first, so that a kill cannot leave half a folder among the whole ones.
                retired = worse.folder.with_name(".retired")
                shutil.rmtree(retired, ignore_errors=True)
                shutil.rmtree(worse.folder.rename(retired))


@torch.no_grad()
def average(folders: Sequence[Path]) -> Checkpoint:
    """The first of these models, with the mean of all their weights."""
    checkpoint = read_folder(folders[0])
    sums = [weight.double() for weight in checkpoint.network.parameters()]
    for folder in folders[1:]:
        for total, weight in zip(sums, read_folder(folder).network.parameters(), strict=True):
            total.add_(weight)
    for total, weight in zip(sums, checkpoint.network.parameters(), strict=True):
        weight.data = (total / len(folders)).float()
    return checkpoint
