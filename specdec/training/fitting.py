"""Setting up Lightning's Trainer for an endless stream of batches, and running it."""

import logging
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.loggers import Logger

from specdec.cluster.ranks import Ranks
from specdec.console import progress
from specdec.errors import SpecDecError
from specdec.models.devices import fast_bfloat16
from specdec.training.resuming import SafeCheckpointIO, SaveLast

log = logging.getLogger(__name__)

# Lightning's advice that does not apply: the DataModule resumes its own stream, and batches need no workers.
_ADVICE = r".*(does not have many workers|LeafSpec|exists and is not empty|sync_dist=True|have no logger|Timer|srun)"
_COUNTS = {  # the least that each may be
    **dict.fromkeys(("max_steps", "val_check_interval", "accumulate_grad_batches", "checkpoint_every"), 1),
    **dict.fromkeys(("log_every_n_steps", "num_sanity_val_steps"), 0),
}


def check_trainer(options: dict[str, Any], checkpoint_every: int) -> None:
    """Refuse before any work what Lightning would trip over later."""
    if options.get("max_steps") is None:
        raise SpecDecError("Training needs trainer.max_steps. Set it, or choose an experiment that trains.")
    given = {f"trainer.{key}": value for key, value in options.items()} | {"checkpoint_every": checkpoint_every}
    for key, value in given.items():
        least = _COUNTS.get(key.removeprefix("trainer."))
        if value is not None and least is not None and (type(value) is not int or value < least):
            raise SpecDecError(f"{key} must be a whole number of at least {least}, not {value!r}.")
    if options.get("max_time") is not None:
        seconds_in(options["max_time"])
    if not isinstance(options.get("profiler") or "", str):
        raise SpecDecError("trainer.profiler must be simple, advanced or pytorch.")
    if options.get("strategy") not in (None, "auto", "ddp"):
        raise SpecDecError("Several ranks always train by DDP. Leave trainer.strategy out.")


def seconds_in(max_time: object) -> int:
    parts = re.fullmatch(r"(\d+):(\d+):(\d+):(\d+)", str(max_time))
    seconds = sum(int(n) * unit for n, unit in zip(parts.groups(), (86400, 3600, 60, 1), strict=True)) if parts else 0
    if not seconds:
        raise SpecDecError(f"trainer.max_time must be DD:HH:MM:SS, as in 00:00:30:00, not {max_time!r}.")
    return seconds


def make_trainer(
    options: dict[str, Any], ranks: Ranks, logger: Logger | None, last: SaveLast, callbacks: Sequence[Callback] = ()
) -> Trainer:
    """`options` are the Trainer's arguments, but `val_check_interval` counts updates and `precision` may be auto."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)  # a profiler's report is a log message
    options = {key: value for key, value in options.items() if value is not None}
    if options.get("precision") == "auto":
        cuda = bool(ranks.devices)
        options["precision"] = "bf16-mixed" if fast_bfloat16("cuda" if cuda else "cpu") else "16-mixed" if cuda else 32
    if options.get("accelerator", "auto") == "auto":
        options["accelerator"] = "cuda" if ranks.devices else "cpu"
    interval = options.get("val_check_interval", options["max_steps"])
    options |= {
        "val_check_interval": interval * options.get("accumulate_grad_batches", 1),
        "devices": list(ranks.devices) or ranks.per_node,
        "num_nodes": ranks.size // ranks.per_node,
        "strategy": "ddp" if ranks.size > 1 else "auto",
    }
    shown = options.pop("enable_progress_bar", True) and ranks.first
    fixed = {
        "logger": logger or False,
        "callbacks": [last, _ValidateLast(), *callbacks, *([_Progress()] if shown else [])],
        "plugins": [SafeCheckpointIO(), _Started(ranks)],
        "default_root_dir": last.file.parent,
        "check_val_every_n_epoch": None,
        "use_distributed_sampler": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,  # Lightning's bars write to standard output
    }
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _ADVICE)
            return Trainer(**fixed, **options)  # type: ignore[arg-type]
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise SpecDecError(f"Bad trainer setting: {error}") from error


def fit(trainer: Trainer, module: LightningModule, data: LightningDataModule, checkpoint: Path) -> None:
    """Train, from `checkpoint` if it exists."""
    # oneDNN compiles a bfloat16 kernel for each shape, and token-count batches have more shapes than it keeps.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8192")
    resume = checkpoint.exists()
    if resume:
        log.info("Resuming from %s", checkpoint)
    with warnings.catch_warnings(), _flushing_denormals():
        warnings.filterwarnings("ignore", _ADVICE)
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint if resume else None)


@contextmanager
def _flushing_denormals() -> Iterator[None]:
    """Tiny gradients would otherwise slow a CPU's arithmetic many times over."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class _Started(LightningEnvironment):
    """Tells Lightning that the ranks are running and joined, whatever started them."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._ranks.local_rank

    def node_rank(self) -> int:
        return self._ranks.rank // self._ranks.per_node

    def teardown(self) -> None:
        """Lightning's would take WORLD_SIZE out of the environment, which is the launcher's."""


class _ValidateLast(Callback):
    """Lightning validates when asked to stop, and not when it reaches `max_steps` between two validations."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step >= trainer.max_steps:
            trainer.should_stop = True


class _Progress(Callback):
    def __init__(self) -> None:
        self._bar = ExitStack()

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._step = trainer.global_step
        self._advance = self._bar.enter_context(progress("Training", trainer.max_steps, self._step))

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._advance(trainer.global_step - self._step)
        self._step = trainer.global_step

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        metrics = ", ".join(f"{name} {value:.3f}" for name, value in trainer.progress_bar_metrics.items())
        log.info("Update %s: %s", f"{trainer.global_step:,}", metrics)

    def on_train_end(self, *_: Any) -> None:
        self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self._bar.close()
