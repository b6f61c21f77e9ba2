"""Keys and values for every layer, allocated once, with a length for each row."""

from dataclasses import dataclass

from torch import Tensor

from specdec.models.devices import upload

_CLEARING_STEP = 32


@dataclass
class KVCache:
    """Holds a source's keys and values (the *memory*), or those of the target so far (the *past*).

    Whatever lies beyond a row's length is masked, so rejecting tokens only lowers that length.
    """

    states: Tensor  # (layers, 2, rows, heads, capacity, head size)
    lengths: list[int]
    cleared: int = 0
    encoded: Tensor | None = None  # (rows, source, width): the encoder's output, in a memory fresh from it

    def reserve(self, width: int) -> None:
        """Make the first `width` columns usable.

        A masked column still has to be finite, since 0 × NaN is NaN. Clearing on demand spares a short
        output the cost of touching all the memory that the length limit allows for.
        """
        if width > self.cleared:
            self.states[..., self.cleared : width + _CLEARING_STEP, :] = 0
            self.cleared = width + _CLEARING_STEP

    def view(self, rows: int, width: int) -> Tensor:
        """The states of the first `rows` rows and `width` columns, fit to attend to."""
        self.reserve(width)
        return self.states[:, :, :rows, :, :width]

    def put(self, rows: list[int], other: "KVCache") -> None:
        """Overwrite `rows` with the rows of `other`."""
        width = max(other.lengths)
        self.reserve(width)
        for index, row in enumerate(rows):
            self.states[:, :, row, :, :width] = other.states[:, :, index, :, :width]
            self.lengths[row] = other.lengths[index]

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
