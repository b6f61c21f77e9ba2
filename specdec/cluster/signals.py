"""The signals by which a scheduler asks a job to stop, held back until the job has saved."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

# A scheduler sends one of these ahead of a time limit or of pre-emption. submitit's handler then requeues the job.
_WARNING_NAMES = {"SIGUSR1", "SIGUSR2", f"SIG{os.environ.get('SUBMITIT_PREEMPT_SIGNAL', 'USR2')}"}
WARNINGS = tuple(kind for kind in signal.Signals if kind.name in _WARNING_NAMES)


class StopSignals:
    """Notes SIGTERM, the scheduler's warnings and any `others`, from `hold` until `release`.

    react: is called when one arrives.
    """

    def __init__(self, *others: signal.Signals, react: Callable[[], object] | None = None) -> None:
        self.received: list[signal.Signals] = []
        self._kinds, self._react = {signal.SIGTERM, *WARNINGS, *others}, react
        self._handlers: dict[signal.Signals, Any] = {}

    def hold(self) -> None:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            self._handlers = {kind: signal.signal(kind, self._note) for kind in self._kinds}

    def release(self) -> None:
        """Put the earlier handlers back, and give them the warnings that they have missed. submitit's exits."""
        handlers, self._handlers = self._handlers, {}
        for kind, handler in handlers.items():
            signal.signal(kind, signal.SIG_DFL if handler is None else handler)
        for kind, handler in handlers.items():
            if kind in self.received and kind in WARNINGS and callable(handler):
                handler(kind, None)

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self.received:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.received.append(signal.Signals(number))
        if self._react:
            self._react()


def ignore_warnings() -> None:
    """For a process whose parent answers them. SLURM warns every process of a job, and by default that kills it."""
    for kind in set(WARNINGS) - {signal.SIGTERM}:
        signal.signal(kind, signal.SIG_IGN)
