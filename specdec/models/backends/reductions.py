"""Reductions over the vocabulary. On a CPU, NumPy's are several times faster than PyTorch's."""

import numpy as np
import torch
from torch import Tensor

from specdec.models.devices import is_host


def argmax(logits: Tensor) -> Tensor:
    """`logits.argmax(-1)`."""
    return torch.from_numpy(logits.numpy().argmax(-1)) if is_host(logits.device) else logits.argmax(-1)


def count_above(logits: Tensor, thresholds: Tensor) -> Tensor:
    """`(logits > thresholds).sum(-1)`."""
    if not is_host(logits.device):
        return (logits > thresholds).sum(-1)
    above = logits.numpy() > thresholds.numpy()
    counts = [np.count_nonzero(row) for row in above.reshape(-1, above.shape[-1])]  # far quicker than with an axis
    return torch.from_numpy(np.array(counts, np.int64).reshape(above.shape[:-1]))
