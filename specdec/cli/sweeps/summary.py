"""One table and one plot of all a sweep's jobs, against the keys in which they differ."""

import logging
import math
import re
from pathlib import Path

from specdec.cli.sweeps.jobs import Job
from specdec.evaluation.plots import Panel, Point, save_plot
from specdec.evaluation.tables import Table

log = logging.getLogger(__name__)

_BY_POSITION = re.compile(r"acceptance\D*\d+$")  # a figure for each position of a block is too many columns


def summarise(jobs: list[Job], folder: Path) -> None:
    typed = dict.fromkeys(key for job in jobs for key in job.overrides)
    keys = [key for key in typed if len({job.overrides.get(key) for job in jobs}) > 1]
    names = [name for name in dict.fromkeys(n for job in jobs for n in job.figures) if not _BY_POSITION.search(name)]
    rows = [
        [
            str(job.number),
            *(_value(job, key) for key in keys),
            *(f"{job.figures[name]:.2f}" if name in job.figures else "" for name in names),
            "" if job.seconds is None else f"{job.seconds:.0f}",
            "stopped" if job.seconds is None else "failed" if job.error else "done",
        ]
        for job in jobs
    ]
    header = ["job", *(re.sub(r"([./])", "\\1\n", title, count=1) for title in (*keys, *names)), "seconds", "status"]
    Table(header, rows).publish(folder / "sweep")
    if done := [job for job in jobs if not job.error]:
        save_plot(folder / "sweep.png", [_panel(done, keys, name) for name in names or ["seconds"]])
    log.info("The table%s and each job's folder are in %s", ", the plot" if done else "", folder)


def _value(job: Job, key: str) -> str:
    value = job.overrides.get(key, "")
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else value


def _panel(jobs: list[Job], keys: list[str], name: str) -> Panel:
    """The key with most values runs along the axis, and each setting of the others is a series."""
    along = max(keys, key=lambda key: len({job.overrides.get(key) for job in jobs}), default=None)
    places = [_value(job, along) if along else str(job.number) for job in jobs]
    numeric = all(map(_is_number, places))
    series: dict[str, list[Point]] = {}
    for job, place in zip(jobs, places, strict=True):
        figure = job.figures.get(name, job.seconds if name == "seconds" else None)
        if figure is not None:
            label = " ".join(f"{key}={_value(job, key)}" for key in keys if key != along)
            series.setdefault(label, []).append(Point(float(place) if numeric else place, figure))
    return Panel(
        along or "job", name, {label: sorted(points) if numeric else points for label, points in series.items()}
    )


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
