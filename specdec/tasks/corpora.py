"""The corpora that a config names."""

import os
from pathlib import Path
from typing import TypeVar

from specdec.config.data import DataConfig
from specdec.data.corpus import Split, find_split
from specdec.data.toy import toy_root
from specdec.errors import SpecDecError, unknown
from specdec.storage import cache_root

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
