"""What tasks take from the config: corpora and models, with a remedy for whichever is missing."""

import logging
import os
from pathlib import Path
from typing import TypeVar

from specdec.config import Config, DataConfig
from specdec.data.corpus import Split, find_split
from specdec.data.toy import toy_root
from specdec.decoder import Decoder, load
from specdec.errors import SpecDecError, unknown
from specdec.storage import cache_root

log = logging.getLogger(__name__)

T = TypeVar("T")

_SPLITS = ("train", "valid", "test")


def split(data: DataConfig, name: str) -> Split:
    if name not in _SPLITS:
        raise unknown("split", name, _SPLITS)
    path = getattr(data, name)
    if not path:
        raise SpecDecError(f"This task needs data.{name}. Set it, or choose an experiment that does.")
    root = data.root or (toy_root() if data.toy else os.environ.get("SPECDEC_DATA") or cache_root() / "corpora")
    return find_split(Path(root).expanduser() / Path(path).expanduser(), data.source, data.target)


def first_examples(data: DataConfig, examples: list[T], name: str) -> list[T]:
    if data.limit is not None and data.limit < 1:
        raise SpecDecError(f"data.limit must be at least 1, not {data.limit}.")
    if not examples:
        raise SpecDecError(f"There are no examples in {name}. Check the files.")
    return examples[: data.limit]


def verifier_path(config: Config) -> str:
    if not config.verifier.path:
        raise SpecDecError("There is no verifier. Set verifier.path, or choose an experiment (see --help).")
    return _trained(config.verifier.path, "verifier")


def drafter_path(config: Config) -> str | None:
    path = config.drafter.path
    return None if not path or path.lower() == "none" else _trained(path, "drafter")


def _trained(path: str, role: str) -> str:
    match Path(path).parts:
        case ("outputs", experiment, "model") if not Path(path).exists():
            raise SpecDecError(
                f"There is no {role} in {path}. Train it with `python run.py experiment={experiment}`, "
                f"or set {role}.path."
            )
    return path


def load_decoder(config: Config, with_drafter: bool = True) -> Decoder:
    verifier, drafter = verifier_path(config), drafter_path(config) if with_drafter else None
    decoder = load(
        verifier, drafter, device=config.device, precision=config.precision, drafter_precision=config.drafter_precision
    )
    log.info(
        "Loaded %s%s on %s, with %s kernels",
        verifier,
        f" and the drafter {drafter}" if drafter else "",
        decoder.engine.verifier.device,
        decoder.kernels,
    )
    return decoder
