"""Checkpoints that survive a kill, and the guard against resuming one under other settings."""

import io
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from specdec.errors import SpecDecError
from specdec.storage import check_version, differences, read_json, replacing, write_json

FORMAT_VERSION = 1
CHECKPOINT_FILE = "last.ckpt"


def claim(output_dir: Path, recipe: dict[str, Any]) -> None:
    """Record the settings that shape this run, unless `output_dir` holds the work of other ones."""
    file = output_dir / "recipe.json"
    if not ((output_dir / CHECKPOINT_FILE).exists() or (output_dir / "model").exists()):
        write_json(file, recipe, FORMAT_VERSION)
        return
    if not file.exists():
        raise SpecDecError(f"{output_dir} holds a model that was not trained there. Choose another output_dir.")
    before = read_json(file, FORMAT_VERSION)
    changes = [f"{key} was {before[key]!r}, is {recipe.get(key)!r}" for key in differences(before, recipe)]
    if changes:
        raise SpecDecError(
            f"{output_dir} holds a run with other settings ({'; '.join(changes)}). Restore those to resume it, "
            "choose another output_dir, or delete the folder to start again."
        )


class SafeCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        content = io.BytesIO()  # through memory, as PyTorch reports a full disk in no recognisable way
        torch.save({**checkpoint, "format_version": FORMAT_VERSION}, content)
        with replacing(Path(path)) as temporary:
            temporary.write_bytes(content.getbuffer())

    def load_checkpoint(self, path: str | Path, *_: Any, **__: Any) -> dict[str, Any]:
        try:
            checkpoint = dict(torch.load(path, map_location="cpu", weights_only=True))
        except Exception as error:  # a broken pickle can raise anything
            raise SpecDecError(f"{path} is cut off or damaged. Restore it, or delete it to train anew.") from error
        check_version(path, checkpoint.get("format_version"), FORMAT_VERSION)
        return checkpoint


class SaveLast(Callback):
    """Keeps the one checkpoint that the same command resumes from. It is only ever taken between updates."""

    def __init__(self, file: Path, every: int) -> None:
        self.file, self.every = file, every
        self._saved = 0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._saved = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step % self.every == 0:
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if trainer.global_step > self._saved:
            self._saved = trainer.global_step
            trainer.save_checkpoint(self.file, weights_only=False)
