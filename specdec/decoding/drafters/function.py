"""Drafting with a function of the user's own."""

import operator
from collections.abc import Callable, Iterable
from itertools import islice

from specdec.decoding.drafters.base import GoOn
from specdec.decoding.job import Job
from specdec.decoding.request import Draft, Request, until_eos
from specdec.errors import SpecDecError

Guess = Callable[[list[int], list[int], int], Iterable[int]]  # from the source, the output so far and a size


class FunctionDrafter:
    block_size = largest_block = 8
    reads_states = False

    def __init__(self, guess: Guess) -> None:
        self.guess = guess

    def begin(self, job: Job) -> "_Drafting":
        return _Drafting(self.guess, job)

    def seconds(self, rows: int, size: int) -> float:
        return 0.0


class _Drafting:
    def __init__(self, guess: Guess, job: Job) -> None:
        self.guess, self.job = guess, job

    def draft(self, rows: list[Request], sizes: list[int], go_on: GoOn | None = None) -> Draft:
        blocks = [self._block(row, size) if size else [] for row, size in zip(rows, sizes, strict=True)]
        # "auto" learns what each level of confidence is worth, so a level for each position stands in for it.
        return Draft(blocks, [[max(0.75 - n / 10, 0) for n in range(len(block))] for block in blocks])

    def _block(self, row: Request, size: int) -> list[int]:
        guessed = self.guess(list(row.source), list(row.tokens), size)  # copies, which it cannot spoil the output by
        try:
            tokens = list(map(operator.index, islice(guessed, size)))
        except TypeError:
            tokens = [-1]
        if not all(0 <= token < self.job.vocab_size for token in tokens):
            raise SpecDecError(
                f"The drafter returned {guessed!r:.60}. Have it return a list of token ids, "
                f"from 0 to {self.job.vocab_size - 1}."
            )
        return until_eos(tokens, self.job.eos)
