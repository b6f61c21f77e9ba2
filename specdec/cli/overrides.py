"""What follows from the keys that were typed, as against those that an experiment set."""

import logging
from collections.abc import Collection
from pathlib import Path

from specdec.config import Config
from specdec.models.defaults import DEFAULTS

log = logging.getLogger(__name__)

_MEASURING = {"evaluate", "tune", "analyse"}
_DECODING = {"generate", "adapt", *_MEASURING}
_MAKING_DATA = {"train", "distill", "prepare"}
_READERS = {  # the tasks that read a key, or the keys under it; the longest match counts, and with none all do
    "input": {"score", *_DECODING},
    "output": {"generate"},
    "targets": {"generate"},
    "trace": {"generate"},
    "logger": {"train", "adapt", "evaluate", "dashboard"},
    "decoding": _DECODING,
    **{f"decoding.{name}": _DECODING | _MAKING_DATA for name in ("prefix", *DEFAULTS)},
    "evaluation": {"score", *_MEASURING},
    "evaluation.metric": {"train", "score", *_MEASURING},
    "tuning": {"tune"},
    "analysis": {"analyse"},
    "adapt": {"adapt"},
    "export": {"export"},
    "distill": {"train", "distill"},
    "data": {"adapt", "score", *_MEASURING, *_MAKING_DATA},
    **{name: {"train"} for name in ("model", "masking", "validation", "optimisation")},
    **{f"optimisation.{name}": {"train", "adapt"} for name in ("learning_rate", "weight_decay")},
    **{name: {"train", "adapt"} for name in ("trainer", "checkpoint_every")},
    **{
        f"trainer.{name}": {"train", "adapt", "distill", *_MEASURING}
        for name in ("devices", "num_nodes", "accelerator")
    },
}


def settle(config: Config, typed: Collection[str]) -> None:
    """Change `config` in place."""
    if "drafter.path" in typed and not config.drafter.named and "decoding.block_size" not in typed:
        config.decoding["block_size"] = None  # the experiment's, which has gone with its drafter
    if "seed" in typed and config.decoding.get("do_sample") and config.decoding.get("seed") is None:
        config.decoding["seed"] = config.seed
    # An experiment that trains a drafter also evaluates it, perhaps into another folder, as a sweep does.
    trained = Path("outputs", config.name, "model")
    own = config.drafter.path == f"{config.output_dir}/model" and "drafter.path" not in typed
    if own and not (config.output_path / "model").exists() and trained.exists():
        config.drafter.path = str(trained)
    if idle := [key for key in typed if not _reads(config.task, key)]:
        log.warning("task=%s makes no use of %s.", config.task, ", ".join(idle))


def _reads(task: str, key: str) -> bool:
    tasks = _READERS.get(key) or _READERS.get(key.partition(".")[0])
    return tasks is None or task in tasks
