"""Where a round's blocks come from: nowhere, or a drafter at a fixed size. `auto.py` has the third way."""

from typing import Protocol

from specdec.decoding.drafters.base import Drafting
from specdec.decoding.request import Draft, Request, Verdict


class Blocks(Protocol):
    def draft(self, rows: list[Request]) -> Draft: ...

    def learn(self, verdicts: list[Verdict]) -> None:
        """Hear how the last draft fared."""


class FixedBlocks:
    def __init__(self, drafting: Drafting | None, size: int) -> None:
        self.drafting, self.size = drafting, size

    def draft(self, rows: list[Request]) -> Draft:
        if self.drafting is not None and any(sizes := [row.room(self.size) for row in rows]):
            return self.drafting.draft(rows, sizes)
        return Draft([[] for _ in rows])

    def learn(self, verdicts: list[Verdict]) -> None:
        pass
