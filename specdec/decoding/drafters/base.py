"""What a drafter must do. Exactness never rests on it: a wrong draft costs only time."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from specdec.decoding.request import Request
from specdec.models.devices import CPU, send, upload, upload_rows

KeepDrafting = Callable[[list[list[float]]], bool]  # is given the confidences of the blocks that could still grow


class Draft:
    """A block for each request, from lists of token ids or from a (batch, width) tensor with each block's size.

    confidence: the drafter's in each token, from 0 to 1.
    probs: (batch, width, vocab) that the tokens were sampled from. Without them, they count as certain.
    """

    def __init__(
        self,
        blocks: Sequence[Sequence[int]] | Tensor,
        confidence: list[list[float]] | None = None,
        probs: Tensor | None = None,
        sizes: list[int] | None = None,
    ) -> None:
        self._given, self.confidence, self.probs = blocks, confidence, probs
        self.sizes = list(map(len, blocks)) if sizes is None else sizes
        self.width = blocks.shape[1] if isinstance(blocks, Tensor) else max(self.sizes, default=0)

    @cached_property
    def tokens(self) -> Tensor:
        return self._given if isinstance(self._given, Tensor) else upload_rows(self._given, CPU)

    @property
    def blocks(self) -> list[list[int]]:
        """As lists, for which a GPU has to be waited for."""
        lists = self._given.tolist() if isinstance(self._given, Tensor) else self._given
        return [list(tokens[:size]) for tokens, size in zip(lists, self.sizes, strict=True)]

    def to(self, device: torch.device) -> "Draft":
        if self.tokens.device != device:
            self.tokens = send(self.tokens, device)
        return self

    def after(self, first: list[list[int]], device: torch.device) -> Tensor:
        """(batch, 1 + width): each block after one more token."""
        if isinstance(self._given, Tensor):
            return torch.cat([upload(first, device), self.to(device).tokens], dim=1)
        return upload_rows([[*token, *block] for token, block in zip(first, self._given, strict=True)], device)

    def spread(self, drafts: list[bool]) -> "Draft":
        """This draft in the rows of a larger batch that `drafts` marks. The others' blocks are empty."""
        places, sizes = upload([row for row, own in enumerate(drafts) if own], CPU), iter(self.sizes)

        def wider(part: Tensor) -> Tensor:
            return part.new_zeros(len(drafts), *part.shape[1:]).index_copy_(0, send(places, part.device), part)

        probs = None if self.probs is None else wider(self.probs)
        return Draft(wider(self.tokens), None, probs, [next(sizes) if own else 0 for own in drafts])


Propose = Callable[[list[Request], list[int], KeepDrafting | None], Draft]  # as `Drafter.draft`


class Drafter(Protocol):
    """Only `draft` has to be written. The rest has these defaults."""

    block_size: int = 8  # for "auto" wherever the block size can change the output
    largest_block: int = 8  # the most that "auto" may try
    reads_states: bool = False  # whether `Request.states` must be kept for it

    def draft(self, requests: list[Request], sizes: list[int], keep_drafting: KeepDrafting | None = None) -> Draft:
        """Guess up to `sizes[i]` tokens after those of `requests[i]`. It may have been left out of earlier rounds.

        With `keep_drafting`, the draft has confidences, and a drafter that pays by the token asks before each.
        """

    def seconds(self, rows: int, size: int) -> float:
        """Roughly what drafting `size` tokens for `rows` requests takes on this machine, encoding aside."""
        return 0.0

    def clear(self) -> None:
        """Free whatever it caches."""
        return None
