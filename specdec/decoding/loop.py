"""The loop that steps an engine for any number of threads."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from specdec.errors import SpecDecError

Modes = Callable[[], AbstractContextManager[None]]


class SharedLoop:
    """One of the threads that wait for results steps the engine, for all of them, until it has its own.

    So a program with one thread starts no other, and Ctrl-C reaches the work that it waits for.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._leader: int | None = None
        self._awaited: dict[int, Callable[[], bool]] = {}  # by thread

    @property
    def leading(self) -> bool:
        """Whether the calling thread is the one that steps."""
        return self._leader == threading.get_ident()

    def run_until(self, ready: Callable[[], bool], step: Callable[[], object], modes: Modes) -> None:
        """The thread that steps does so within `modes()`."""
        thread = threading.get_ident()
        if self.leading:
            raise SpecDecError("A drafter, rule or logits processor called its own decoder. Load another for that.")
        try:
            with self._changed:
                self._awaited[thread] = ready
                self._changed.wait_for(lambda: self._leader is None or ready())
                del self._awaited[thread]
                self._leader = self._leader or thread
            if self._leader == thread and not ready():
                with modes():
                    self._lead(ready, step)
        finally:
            if self._leader == thread:
                self._leader = None
            with self._changed:
                self._awaited.pop(thread, None)
                if self._leader is None:
                    self._changed.notify_all()

    def _lead(self, ready: Callable[[], bool], step: Callable[[], object]) -> None:
        while not ready():
            step()
            if self._awaited:
                with self._changed:
                    if any(waiting() for waiting in self._awaited.values()):
                        self._changed.notify_all()
