"""What every reader has."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from specdec.errors import SpecDecError

TextPair = tuple[str, str]


@dataclass(frozen=True)
class Split(ABC):
    files: list[Path]  # all that is read, so that their content identifies the split
    sides: tuple[str, str]  # the names of the source and the target: languages, columns or fields

    @abstractmethod
    def pairs(self) -> Iterator[TextPair]: ...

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
