"""One source on its way through decoding, and the blocks that are drafted for it."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal

from numpy.random import Generator
from torch import Tensor

FinishReason = Literal["eos", "length"]


@dataclass(eq=False)
class Row:
    source: list[int]
    limit: int  # on new tokens
    random: Generator | None = None  # its own stream, so that a sample does not depend on the batch
    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    history: list[tuple[list[int], int]] = field(default_factory=list)  # each round's block, and how much was kept
    relaxed: list[int] = field(default_factory=list)  # the places in `tokens` that only the relaxed rule let in

    def room(self, size: int) -> int:
        """How many of `size` tokens can be drafted: the verifier's own token must still fit after them."""
        return min(size, self.limit - len(self.tokens) - 1)

    def advance(self, block: list[int], kept: int, token: int, eos: Container[int]) -> None:
        """End a round: keep the start of its block, then the verifier's own token."""
        self.extend([*block[:kept], token], eos)
        self.history.append((block, kept))
        self.rounds += 1
        self.drafted += len(block)
        self.accepted += kept

    def extend(self, tokens: list[int], eos: Container[int]) -> None:
        self.tokens += until_eos(tokens, eos)
        if self.tokens[-1] in eos:
            self.finish_reason = "eos"
        elif len(self.tokens) >= self.limit:
            self.finish_reason = "length"


@dataclass
class Draft:
    """A block for each row. Blocks may differ in length, and only a block's last token can be EOS."""

    blocks: list[list[int]]
    confidence: list[list[float]] | None = None  # the drafter's, in each token, from 0 to 1
    distributions: Tensor | None = None  # (rows, block, vocab) that tokens were sampled from; None if certain

    @property
    def width(self) -> int:
        return max(map(len, self.blocks))


def until_eos(tokens: list[int], eos: Container[int]) -> list[int]:
    """`tokens` up to and including the first EOS."""
    for index, token in enumerate(tokens):
        if token in eos:
            return tokens[: index + 1]
    return tokens
