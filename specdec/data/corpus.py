"""A split of a corpus: finding its files, and reading them as (source, target) pairs."""

import json
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Protocol

from specdec.data.lines import read_lines
from specdec.errors import SpecDecError


class Split(Protocol):
    @property
    def files(self) -> list[Path]: ...

    def pairs(self) -> Iterator[tuple[str, str]]: ...


@dataclass(frozen=True)
class AlignedFiles:
    """Line n of `target` belongs to line n of `source`."""

    source: Path
    target: Path

    @property
    def files(self) -> list[Path]:
        return [self.source, self.target]

    def pairs(self) -> Iterator[tuple[str, str]]:
        blank = 0  # held back until text follows: blank lines at the end of either file are not examples
        for source, target in zip_longest(read_lines(self.source), read_lines(self.target)):
            if not ((source or "").strip() or (target or "").strip()):
                blank += 1
                continue
            if source is None or target is None:
                counts = [sum(1 for _ in read_lines(file)) for file in self.files]
                raise SpecDecError(
                    f"{self.source} has {counts[0]:,} lines and {self.target} has {counts[1]:,}. "
                    "The two sides need one line for each example."
                )
            yield from [("", "")] * blank
            blank = 0
            yield source, target


@dataclass(frozen=True)
class JsonLines:
    """One JSON object a line, with a field for each side."""

    file: Path
    source: str
    target: str

    @property
    def files(self) -> list[Path]:
        return [self.file]

    def pairs(self) -> Iterator[tuple[str, str]]:
        for number, line in enumerate(read_lines(self.file), 1):
            if line.strip():
                place = f"{self.file}, line {number},"
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError) as error:
                    raise SpecDecError(f"{place} is not JSON ({error}). Put one object on each line.") from error
                if not isinstance(record, dict):
                    raise SpecDecError(f"{place} is not a JSON object. Put one object on each line.")
                yield _field(record, self.source, place), _field(record, self.target, place)


def _field(record: dict[str, object], name: str, place: str) -> str:
    text = record.get(name)
    if not isinstance(text, str):
        raise SpecDecError(
            f"{place} has no text in the field {name!r}. Set data.source and data.target to two of: "
            f"{', '.join(record)}."
        )
    return unicodedata.normalize("NFC", text)


class MissingSplitError(SpecDecError):
    """The files of a split are not there."""


def find_split(path: Path, source: str, target: str) -> Split:
    """`path` is a JSON Lines file with the fields `source` and `target`, or the stem of two files that end so."""
    if path.name.lower().endswith((".jsonl", ".jsonl.gz")):
        return JsonLines(_existing([path])[0], source, target)
    if Path(f"{path}.jsonl").is_file():
        return JsonLines(Path(f"{path}.jsonl"), source, target)
    return AlignedFiles(*_existing([Path(f"{path}.{side}") for side in (source, target)]))


def _existing(paths: list[Path]) -> list[Path]:
    found = [path if path.is_file() else Path(f"{path}.gz") for path in paths]
    missing = [str(path) for path, file in zip(paths, found, strict=True) if not file.is_file()]
    if missing:
        raise MissingSplitError(
            f"Cannot find {' and '.join(missing)}. Put the corpus there, or point data.root (or SPECDEC_DATA) "
            "at the folder that holds it."
        )
    return found
