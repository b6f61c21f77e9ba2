"""Checkpoints that survive a kill, and the guard against resuming one under other settings."""

import io
import logging
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from specdec.errors import SpecDecError
from specdec.models.io.pickles import fields, read_pickle
from specdec.storage.files import ensure_writable, remove_leftovers, replacing
from specdec.storage.records import check_version, differences, read_record, write_record

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
CHECKPOINT_FILE = "last.ckpt"
RECIPE_FILE = "recipe.json"
BEST_FOLDER = "checkpoints"
MODEL_FOLDER = "model"


@contextmanager
def claim(output_dir: Path, recipe: dict[str, Any], work: Sequence[str] = ()) -> Iterator[None]:
    """Hold `output_dir` for this run, unless another has it now or has left work there under other settings.

    work: the names of what counts as such work, beyond checkpoints and the model.
    """
    ensure_writable(output_dir)
    try:
        held = FileLock(output_dir / ".lock").acquire(blocking=False)
    except Timeout:
        raise SpecDecError(
            f"Another run is training in {output_dir}. Wait for it, or choose another output_dir."
        ) from None
    with held:
        _record(output_dir, recipe, (CHECKPOINT_FILE, BEST_FOLDER, MODEL_FOLDER, *work))
        for name in (CHECKPOINT_FILE, MODEL_FOLDER):
            remove_leftovers(output_dir, name)
        remove_leftovers(output_dir / BEST_FOLDER)
        yield


def _record(output_dir: Path, recipe: dict[str, Any], work: Sequence[str]) -> None:
    file = output_dir / RECIPE_FILE
    if not any((output_dir / name).exists() for name in work):
        write_record(file, recipe, FORMAT_VERSION)
        return
    if not file.exists():
        raise SpecDecError(f"{output_dir} holds a model that was not trained there. Choose another output_dir.")
    before = read_record(file, FORMAT_VERSION)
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
        checkpoint = fields(read_pickle(Path(path), "Restore it, or delete it to train anew."))
        check_version(path, checkpoint.get("format_version"), FORMAT_VERSION)
        return checkpoint


class SaveLast(Callback):
    """Keeps the one checkpoint that the same command resumes from, and saves it before giving way to a signal.

    A checkpoint stands for a whole number of updates, with their validation done. Everything else follows from that
    number, so it can be taken before any batch, and resumed with the batches of an update spread over other ranks.
    """

    def __init__(self, file: Path, every: int) -> None:
        self.file, self.every = file, every
        self._saved = 0
        self._signal: signal.Signals | None = None

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["callbacks"].pop("Timer", None)  # `max_time` is for each start, as a cluster's time limits are

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Lightning's own counters are in one rank's batches, and may stand in the middle of an update.
        del checkpoint["loops"]
        self._saved = updates = checkpoint["global_step"]
        loop = trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.increment_by(updates)
        loop.batch_progress.total.increment_by(updates * trainer.accumulate_grad_batches)
        loop._batches_that_stepped = updates  # the step that loggers are given

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Lightning's handler saves nothing, and starts a collective wherever the signal finds one rank.
        # It puts the process's own handlers back when training ends.
        for kind in (signal.SIGTERM, signal.SIGINT):
            signal.signal(kind, self._note)

    def _note(self, number: int, _: object) -> None:
        if number == self._signal == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self._signal = self._signal or signal.Signals(number)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        stop = trainer.strategy.reduce_boolean_decision(self._signal is not None, all=False)
        if stop or trainer.global_step % self.every == 0:
            self._save(trainer)
        if stop:
            cause = self._signal or signal.SIGTERM  # or else another rank had the signal
            log.warning("Stopped by %s after update %s. The same command goes on.", cause.name, f"{self._saved:,}")
            raise SystemExit(128 + cause)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if trainer.global_step > self._saved:
            self._saved = trainer.global_step
            trainer.save_checkpoint(self.file, weights_only=False)
