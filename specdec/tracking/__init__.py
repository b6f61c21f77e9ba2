"""What a run logs beyond numbers. These calls do nothing on a logger that has no place for such things."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any


def log_table(logger: object, name: str, columns: Sequence[str], rows: Iterable[Sequence[Any]], step: int = 0) -> None:
    if hasattr(logger, "log_table"):
        logger.log_table(name, list(columns), [list(row) for row in rows], step=step)


class Loggers(list[Any]):
    """A run's Lightning loggers, as a Trainer takes them. Outside a Trainer they act as one."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        for logger in self:
            logger.log_metrics(dict(metrics), step)

    def log_table(self, name: str, columns: list[str], rows: list[list[Any]], step: int = 0) -> None:
        for logger in self:
            log_table(logger, name, columns, rows, step)

    def log_model(self, folder: Path) -> None:
        """Offer a finished model's folder. A logger keeps it only if `logger.log_model` says so."""
        for logger in self:
            if hasattr(logger, "log_folder"):
                logger.log_folder(folder)

    def finalize(self, status: str) -> None:
        for logger in self:
            logger.finalize(status)
