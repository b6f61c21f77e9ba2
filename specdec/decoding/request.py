"""One source on its way through decoding, and the blocks that are drafted for it."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal

import torch
from numpy.random import Generator
from torch import Tensor

from specdec.models.devices import upload_rows

FinishReason = Literal["eos", "length"]
Verdict = tuple[int, int]  # how many drafted tokens are kept, and the verifier's own token after them

UNREAD = -1  # stands in a block for a token that is still on the device


@dataclass
class States:
    """What the verifier has computed for a row, kept for a drafter that reads it."""

    source: Tensor | None = None  # (source, width): the encoder's output
    target: list[Tensor] = field(default_factory=list)  # (width,) behind the scores of each token; then stale ones


@dataclass(eq=False)
class Request:
    source: list[int]
    limit: int  # on new tokens
    lead: list[int] = field(default_factory=list)  # what the decoder reads first: the start token, or the prompt
    random: Generator | None = None  # its own stream, so that a sample does not depend on the batch
    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    history: list[tuple[list[int], int]] = field(default_factory=list)  # each round's block, and how much was kept
    relaxed: list[int] = field(default_factory=list)  # the places in `tokens` that only the relaxed rule let in
    states: States | None = None  # if anything wants them

    @property
    def latest(self) -> int:
        """The token that the next round's pass begins with."""
        return (self.tokens or self.lead)[-1]

    @property
    def seen(self) -> int:
        """How many tokens stand before that one."""
        return len(self.lead) + len(self.tokens) - 1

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
    unread: Tensor | None = None  # (rows, block): the tokens, while `blocks` holds UNREAD in their places
    eos: Container[int] = ()  # where unread blocks will be cut

    @property
    def width(self) -> int:
        return max(map(len, self.blocks))

    def tokens(self, device: torch.device) -> Tensor:
        return upload_rows(self.blocks, device) if self.unread is None else self.unread

    def read(self, *parts: Tensor) -> list[list[int]]:
        """Fetch `parts`, each (rows, any), side by side. Unread tokens come along, so the host waits only once."""
        width = sum(part.shape[1] for part in parts)
        parts += () if self.unread is None else (self.unread,)
        table = torch.cat(parts, dim=1).tolist() if parts else []
        if self.unread is not None:
            for block, values in zip(self.blocks, table, strict=True):
                block[:] = until_eos(values[width:][: len(block)], self.eos)
            self.unread = None
        return [values[:width] for values in table]

    def passed(self, passes: Tensor) -> Tensor:
        """(rows, block) of whether each token passes -> (rows, 1) of how many do before the first that fails."""
        sizes = upload_rows([[len(block)] for block in self.blocks], passes.device)
        return torch.minimum(passes.long().cumprod(1).sum(1, keepdim=True), sizes)


def until_eos(tokens: list[int], eos: Container[int]) -> list[int]:
    """`tokens` up to and including the first EOS."""
    for index, token in enumerate(tokens):
        if token in eos:
            return tokens[: index + 1]
    return tokens
