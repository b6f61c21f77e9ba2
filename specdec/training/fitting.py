"""Setting up Lightning's Trainer for an endless stream of batches, and running it."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.loggers import Logger

from specdec.console import progress
from specdec.errors import SpecDecError
from specdec.models.devices import fast_bfloat16
from specdec.training.resuming import SafeCheckpointIO, SaveLast

log = logging.getLogger(__name__)

# Lightning's advice that does not apply: the DataModule resumes its own stream, and batches need no workers.
_ADVICE = r".*(does not have many workers|resuming from a checkpoint that ended|LeafSpec|exists and is not empty)"


def make_trainer(options: dict[str, Any], logger: Logger, checkpoint: Path, checkpoint_every: int) -> Trainer:
    """`options` are the Trainer's arguments. `precision: auto` is mixed precision where the device is fast at it."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    options = {key: value for key, value in options.items() if value is not None}
    for key, value in (("trainer.max_steps", options.get("max_steps")), ("checkpoint_every", checkpoint_every)):
        if not isinstance(value, int) or value < 1:
            raise SpecDecError(f"{key} must be a whole number of at least 1, not {value!r}.")
    if options.get("precision") == "auto":
        cuda = options.get("accelerator") != "cpu" and torch.cuda.is_available()
        options["precision"] = "bf16-mixed" if fast_bfloat16("cuda" if cuda else "cpu") else "16-mixed" if cuda else 32
    callbacks: list[Callback] = [SaveLast(checkpoint, checkpoint_every)]
    if options.pop("enable_progress_bar", True):
        callbacks.append(_Progress())
    fixed = {
        "logger": logger,
        "callbacks": callbacks,
        "plugins": [SafeCheckpointIO()],
        "default_root_dir": checkpoint.parent,
        "check_val_every_n_epoch": None,
        "use_distributed_sampler": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,  # Lightning's bars write to standard output
    }
    try:
        return Trainer(**fixed, **options)  # type: ignore[arg-type]
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise SpecDecError(f"Bad trainer setting: {error}") from error


def fit(trainer: Trainer, module: LightningModule, data: LightningDataModule, checkpoint: Path) -> dict[str, float]:
    """Train, from `checkpoint` if it exists. Returns the validation scores of the final weights."""
    # oneDNN compiles a bfloat16 kernel for each shape, and token-count batches have more shapes than it keeps.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8192")
    resume = checkpoint.exists()
    if resume:
        log.info("Resuming from %s", checkpoint)
    with warnings.catch_warnings(), _flushing_denormals():
        warnings.filterwarnings("ignore", _ADVICE)
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint if resume else None)
        scores = trainer.validate(module, datamodule=data, verbose=False)
    return dict(scores[0]) if scores else {}


@contextmanager
def _flushing_denormals() -> Iterator[None]:
    """Tiny gradients would otherwise slow a CPU's arithmetic many times over."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class _Progress(Callback):
    def __init__(self) -> None:
        self._bar = ExitStack()

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._step = trainer.global_step
        if trainer.is_global_zero:
            self._advance = self._bar.enter_context(progress("Training", trainer.max_steps, self._step))

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_global_zero:
            self._advance(trainer.global_step - self._step)
            self._step = trainer.global_step

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.is_global_zero and trainer.state.fn == "fit":
            metrics = ", ".join(f"{name} {value:.3f}" for name, value in trainer.progress_bar_metrics.items())
            log.info("Update %s: %s", f"{trainer.global_step:,}", metrics)

    def on_train_end(self, *_: Any) -> None:
        self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self._bar.close()
