"""The CPU threads that a pass runs on: their number, and OpenMP's pools of them."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch

_SOFT_PAUSE = 1  # omp_pause_soft
_renewals: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()


@contextmanager
def thread_count(threads: int | None) -> Iterator[None]:
    """Compute on this many threads, and then give the calling program its own number back."""
    before = torch.get_num_threads()
    if threads is None or threads == before:
        yield
        return
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def release_pool() -> None:
    """End the calling thread's OpenMP workers. Its next parallel operation starts new ones.

    Each Python thread has its own. Once they outnumber the cores, all of them sleep between operations.
    """
    with suppress(OSError, AttributeError):  # this PyTorch has no OpenMP 5
        _pytorch().omp_pause_resource_all(_SOFT_PAUSE)


@cache
def _pytorch() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)


def renew_after_fork(owner: Any, renew: Callable[[Any], None]) -> None:
    """Have a forked process call `renew(owner)`: it has none of the threads that held the owner's locks and work."""
    _renewals[owner] = renew


def _renew_all() -> None:
    for owner, renew in list(_renewals.items()):
        renew(owner)


if hasattr(os, "register_at_fork"):
    # A child that inherited a pool would wait for ever for its workers.
    os.register_at_fork(before=release_pool, after_in_child=_renew_all)
