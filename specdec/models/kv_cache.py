"""The KV cache: keys and values for every layer, with a length for each row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from specdec.models.devices import upload


@dataclass
class KVCache:
    """Holds the keys and values of the target so far or, as a cross-attention cache, those of the sources.

    Whatever lies beyond a row's length is masked, so rejecting tokens only lowers that length. It must still be
    finite, since 0 × NaN is NaN.
    """

    states: Tensor  # (layers, 2, rows, heads, capacity, head size)
    lengths: list[int]
    encoded: Tensor | None = None  # (rows, source, width): the encoder's output, in a cache fresh from it
    readers: list[int] = field(default_factory=list)  # the rows of a pass that share each source; if empty, one

    @property
    def capacity(self) -> int:
        return self.states.shape[4]

    def view(self, rows: int, width: int) -> Tensor:
        """The states of the first `rows` rows and `width` columns."""
        return self.states[:, :, :rows, :, :width]

    def before(self, rows: int, tokens: int) -> tuple[Tensor, Tensor]:
        """For a pass of (rows, tokens): where each row goes on from, and the states that it writes and attends to."""
        starts = self.lengths[:rows]
        return upload(starts, self.states.device), self.view(rows, max(starts) + tokens)

    def sources(self, rows: int) -> tuple[Tensor, Tensor]:
        """The lengths and states that a pass of `rows` attends to: of one source a row, or one for each equal group."""
        readers, device = self.readers or [1] * rows, self.states.device
        known = self.lengths[: len(readers)]
        lengths, states = upload(known, device), self.view(len(known), max(known))
        if min(readers) == max(readers):
            return lengths, states
        each = upload([source for source, count in enumerate(readers) for _ in range(count)], device)
        return lengths[each], states.index_select(2, each)

    def put(self, rows: Sequence[int], other: "KVCache", origins: Sequence[int] = ()) -> None:
        """Overwrite `rows` with the rows of `other`: its first, or else its `origins`."""
        for row, origin in zip(rows, origins or range(len(rows)), strict=True):
            length = self.lengths[row] = other.lengths[origin]
            if length:
                self.states[:, :, row, :, :length] = other.states[:, :, origin, :, :length]

    def gather(self, origins: dict[int, int]) -> None:
        """Give each row in `origins` what the row that it maps to holds now."""
        moves = {row: origin for row, origin in origins.items() if row != origin}
        if moves:
            lengths = [self.lengths[origin] for origin in moves.values()]
            used = self.states[..., : max(lengths), :]
            rows, sources = upload([list(moves), list(moves.values())], used.device)
            used.index_copy_(2, rows, used.index_select(2, sources))
            for row, length in zip(moves, lengths, strict=True):
                self.lengths[row] = length


@dataclass
class StaticKVCache(KVCache):
    """A fixed view of a cache, with its lengths in a tensor. A pass over it has the same shapes whatever they are."""

    lengths: Any  # (rows,)

    def before(self, rows: int, tokens: int) -> tuple[Tensor, Tensor]:
        return self.lengths, self.states

    def sources(self, rows: int) -> tuple[Tensor, Tensor]:
        return self.lengths, self.states


def bucket(size: int) -> int:
    """The first of 1, 2, 3, 4, 6, 8, 12, 16, 24, ... that holds `size`."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power
