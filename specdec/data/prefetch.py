"""Building a GPU's batches ahead of it, in pinned memory, from which a copy needs no wait."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

B = TypeVar("B")

_AHEAD = 4  # batches


def prefetched(batches: Iterator[B], device: torch.device) -> Iterator[B]:
    """The same endless stream of dictionaries, built by a worker. A CPU has no core to spare for one.

    The worker is a thread: a batch is a few NumPy calls, and a process would die of the signal that a cluster sends
    to all of a job, before the run had saved its checkpoint.
    """
    if device.type == "cpu":
        yield from batches
        return
    with ThreadPoolExecutor(1, "batches") as worker:
        waiting = deque(worker.submit(_build, batches, device) for _ in range(_AHEAD))
        while True:
            yield waiting.popleft().result()
            waiting.append(worker.submit(_build, batches, device))


def _build(batches: Iterator[Any], device: torch.device) -> Any:
    batch = next(batches)
    if device.type != "cuda":
        return batch
    with torch.cuda.device(device):  # or every rank's worker would open a context on the first GPU
        return {name: value.pin_memory() if isinstance(value, Tensor) else value for name, value in batch.items()}
