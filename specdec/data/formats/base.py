"""What every reader has."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from specdec.errors import SpecDecError

TextPair = tuple[str, str]
TextExample = tuple[str, list[str]]  # a source and its references, of which there is at least one


@dataclass(frozen=True)
class Reading:
    """What a file cannot say about itself. The fields are the `data` keys of the same names."""

    encoding: str | None = None
    columns: Sequence[str | int] | None = None
    separator: str | None = None
    lists: str | None = None


@dataclass(frozen=True)
class Split(ABC):
    files: list[Path]  # all that is read, so that their content identifies the split
    sides: tuple[str, str]  # the names of the source and the target: languages, columns or fields
    reading: Reading = field(default=Reading(), kw_only=True)

    @abstractmethod
    def pairs(self) -> Iterator[TextPair]: ...

    def examples(self) -> Iterator[TextExample]:
        return ((source, [target]) for source, target in self.pairs())

    def options(self) -> list[str]:
        """What decides the pairs besides the files and the sides, for a cache's key. Empty by default."""
        return [f"{key}={value}" for key, value in vars(self.reading).items() if value]

    def positions(self, names: Iterable[str], place: str) -> list[int] | None:
        """Where the two sides stand among `names`, whatever their case and spacing. None if one is not there."""
        folded = [_folded(name) for name in names]
        wanted = [_folded(side) for side in self.sides]
        if not set(wanted) <= set(folded):
            return None
        for side, name in zip(self.sides, wanted, strict=True):
            if folded.count(name) > 1:
                raise SpecDecError(f"{place} has the name {side!r} more than once. Rename all but one.")
        return [folded.index(name) for name in wanted]

    def lacking(self, place: str, kind: str, names: Iterable[str]) -> SpecDecError:
        """The error for a file that has other `names` than the two sides."""
        found = ", ".join(repr(name[:40]) for name in list(names)[:20]) or "none"
        return SpecDecError(
            f"{place} does not have the {kind} {self.sides[0]!r} and {self.sides[1]!r}: it has {found}. "
            "Set data.source and data.target to two that it has, or use a file with both."
        )


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", name).casefold())
