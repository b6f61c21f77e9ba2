"""Mapping a function over a stream in worker processes, in order and in bounded memory."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from specdec.checks import Count, check_value
from specdec.errors import SpecDecError

T = TypeVar("T")
R = TypeVar("R")

_MOST_WORKERS = 16  # one reader keeps no more than these busy
_FEW = 16  # items that are done sooner than workers start

_function: Callable[[Any], Any]  # in a worker


def parallel_map(function: Callable[[T], R], items: Iterable[T], workers: int | None = None) -> Iterator[R]:
    """Workers are forked, so they need no imports and `function` may be a closure. Only Linux forks safely."""
    check_value("data.workers", workers, Count | None)
    items = iter(items)
    first = list(islice(items, _FEW))
    workers = (workers or _cores()) if sys.platform == "linux" else 1
    if workers == 1 or len(first) < _FEW:
        yield from map(function, chain(first, items))
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function,))
    running: deque[Future[R]] = deque()
    try:
        with warnings.catch_warnings():  # the first task forks the workers, which use none of this process's threads
            warnings.filterwarnings("ignore", ".*is multi-threaded", DeprecationWarning)
            running.append(pool.submit(_apply, first[0]))
        for item in chain(first[1:], items):
            running.append(pool.submit(_apply, item))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except BrokenProcessPool as error:
        raise SpecDecError("A worker was killed, perhaps for lack of memory. Lower data.workers.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _cores() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads do not survive a fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """An orphan would wait for ever, and hold the cache's lock that it inherited."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _apply(item: Any) -> Any:
    return _function(item)
