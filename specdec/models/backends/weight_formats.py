"""Holding a matrix in fewer bits."""

import torch
from torch import Tensor


def narrowest_exact(weight: Tensor) -> Tensor:
    """`weight` in 16 bits if that changes not one value, or else as it is.

    Many float32 checkpoints were trained or saved in 16 bits: T5 in bfloat16, bart-large-cnn in float16.
    """
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(weight[:1].to(dtype).float(), weight[:1]):  # one row turns most away at no cost
            narrow = weight.to(dtype)
            if all(torch.equal(a.float(), b) for a, b in zip(narrow.split(256), weight.split(256), strict=True)):
                return narrow
    return weight


def quantise(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """int8 values from -127 to 127, and the scale of each row."""
    low, high = matrix.amin(1), matrix.amax(1)
    scales = torch.maximum(high, -low).clamp_(min=1e-20) / 127
    return (matrix / scales[:, None]).round_().to(torch.int8), scales
