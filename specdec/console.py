"""Logs and progress. Both go to standard error, which leaves standard output to results."""

import io
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # work that has no terminal runs without rich
    from rich.console import Console

log = logging.getLogger(__name__)

_QUIET_SECONDS = 15  # between progress lines where there is no terminal to redraw


@cache
def _console() -> "Console":
    from rich.console import Console

    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _console().print(self.format(record))


def log_to_stderr(level: int) -> None:
    logger = logging.getLogger("specdec")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(level)
    logging.raiseExceptions = False  # or a library whose own log is on a full disk prints a traceback for each line


def forgive_encoding() -> None:
    """Tables hold β and ×, which a narrow locale lacks. Decoded text is not affected: it goes out as UTF-8 bytes."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def flush_results() -> None:
    """Raise now if standard output cannot be written, and drop the rest, which Python would try again as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


@contextmanager
def progress(title: str, total: int | None, done: int = 0, hidden: bool = False) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar on a terminal, and logs a line now and then elsewhere.

    The bar is drawn only when it advances, so no thread competes with code that is being timed.
    """
    terminal = not hidden and sys.stderr is not None and sys.stderr.isatty() and _console().is_terminal
    shown = time.monotonic()

    def advance(steps: int) -> None:
        nonlocal done, shown
        done += steps
        if not hidden and time.monotonic() - shown > (0.2 if terminal else _QUIET_SECONDS):
            shown = time.monotonic()
            if terminal:
                bar.update(task, completed=done, refresh=True)
            else:
                log.info("%s: %s", title, f"{done:,}" if total is None else f"{done:,} of {total:,}")

    if not terminal:
        yield advance
        return
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=_console(), auto_refresh=False, transient=True, redirect_stdout=False)
    task = bar.add_task(escape(title), total=total, completed=done)
    with bar:
        yield advance
