"""Letting a drafter's cross-attention look ahead in the source."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad


class SourceWindow(nn.Module):
    """Each key and value becomes a learned mix, channel by channel, of its own position's and those before it.

    A head whose keys come from n positions back finds the token that is being translated, and reads the nth after
    it, as the later positions of a block need. Head n of each layer starts so. It runs once a source.
    """

    def __init__(self, size: int, layers: int, heads: int, head_size: int) -> None:
        super().__init__()
        weights, numbers = torch.zeros(size, layers, 2, heads), torch.arange(heads)
        weights[numbers % size, :, 0, numbers] = weights[0, :, 1] = 1
        self.weight = nn.Parameter(weights.flatten(1).repeat_interleave(head_size, dim=1))

    def forward(self, projected: Tensor) -> Tensor:
        """(rows, source, the keys and values of every layer side by side) -> the same."""
        back, weight = len(self.weight) - 1, self.weight.to(projected.dtype)
        earlier, mixed = pad(projected, (0, 0, back, 0)), projected * weight[0]
        for distance in range(1, back + 1):
            mixed = mixed.addcmul(earlier[:, back - distance : -distance], weight[distance])
        return mixed
