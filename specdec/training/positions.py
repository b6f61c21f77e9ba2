"""Picking out the positions of a batch that have a loss, without waiting for a device."""

import torch
from torch import Tensor

from specdec.models.devices import is_host


class Positions:
    """The positions where `wanted` is true. Calling it gathers them from a tensor whose shape starts as `wanted`'s.

    How many there are is known only to the device that holds `wanted`. A CPU counts them, and computes no others.
    A GPU would have to be waited for, so there the padding comes along, and `real` tells it apart.

    columns: (rows, count) that include all the wanted ones, each once. A GPU then takes these, and not whole rows.
    """

    def __init__(self, wanted: Tensor, columns: Tensor | None = None) -> None:
        self.shape, self.index = wanted.shape, None
        if is_host(wanted.device):
            self.index = wanted.flatten().nonzero()[:, 0]
        elif columns is not None:
            self.index = (columns + wanted.shape[1] * torch.arange(len(wanted), device=wanted.device)[:, None]).ravel()
        self.real = self(wanted)

    def __call__(self, values: Tensor) -> Tensor:
        """(*shape, ...) -> (positions, ...)."""
        flat = values.flatten(0, len(self.shape) - 1)
        return flat if self.index is None else flat.index_select(0, self.index)

    def total(self, values: Tensor) -> Tensor:
        """The sum of (positions,) over the real ones."""
        return torch.where(self.real, values, 0).sum()

    def spread(self, flags: Tensor) -> Tensor:
        """(positions,) of flags -> `shape`, false wherever no real position is."""
        flags = flags & self.real
        if self.index is not None:
            flags = flags.new_zeros(self.shape.numel()).scatter_(0, self.index, flags)
        return flags.view(self.shape)
