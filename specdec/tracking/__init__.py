"""What a run logs beyond numbers. These calls do nothing on a logger that has no place for such things."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any


def log_table(logger: object, name: str, columns: Sequence[str], rows: Iterable[Sequence[Any]], step: int = 0) -> None:
    if hasattr(logger, "log_table"):
        logger.log_table(name, list(columns), [list(row) for row in rows], step=step)


def log_model(logger: object, folder: Path) -> None:
    """Offer a finished model's folder. The logger keeps it only if `logger.log_model` says so."""
    if hasattr(logger, "log_folder"):
        logger.log_folder(folder)
