"""A sweep's jobs. Each is a process of its own, so that a crash, a leak or an open W&B run ends with it."""

import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from specdec.config import Config
from specdec.console import log_to_stderr
from specdec.errors import SpecDecError
from specdec.installation import CHECKOUT
from specdec.storage.files import ensure_writable
from specdec.storage.records import read_record, write_record

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass
class Job:
    """What `job.json` holds."""

    sweep: str
    number: int
    overrides: dict[str, str]
    error: str | None = "It did not finish."
    seconds: float | None = None
    figures: dict[str, float] = field(default_factory=dict)


@dataclass
class Sweep:
    folder: Path | None = None  # until it begins
    name: str = ""  # tells its jobs from those that an earlier sweep left, and is their group in W&B

    def begin(self, experiment: str, output_dir: str) -> Path:
        folder = Path(output_dir).expanduser().absolute()
        ensure_writable(folder)
        self.folder, self.name = folder, f"{experiment}-{datetime.now():%Y%m%d-%H%M%S-%f}"[:-3]
        return folder

    def jobs(self) -> list[Job]:
        found = []
        for file in self.folder.glob("*/job.json") if self.folder else ():
            with suppress(SpecDecError):  # not one of this sweep's, which are whole and in today's format
                record = read_record(file, FORMAT_VERSION)
                if record.get("sweep") == self.name:
                    found.append(Job(**record))
        return sorted(found, key=lambda job: job.number)

    def summarise(self) -> str | None:
        """Print and write the table and the plot, if any job has run. Returns an account of those that failed."""
        if self.folder is None or not (jobs := self.jobs()):
            return None
        from specdec.cli.sweeps.summary import summarise  # brings in Matplotlib

        summarise(jobs, self.folder)
        failures = [f"\n  job {job.number}: {job.error}" for job in jobs if job.error]
        return f"{len(failures)} of {len(jobs)} jobs failed:{''.join(failures)}" if failures else None


def run_job(config: Config, sweep: Sweep, number: int, overrides: dict[str, str]) -> None:
    """Run one job in `<the sweep's folder>/<number>`. Its failure is recorded there, not raised."""
    assert sweep.folder is not None
    folder, job = sweep.folder / str(number), Job(sweep.name, number, overrides)
    # A launcher that gives a job several tasks calls this in each, and only the first has results.
    first = os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"

    def record() -> None:
        if first:
            write_record(folder / "job.json", asdict(job), FORMAT_VERSION)

    log_to_stderr(logging.INFO)  # a launcher's worker has not been through `main`
    log.info("Job %d: %s", number, " ".join(f"{key}={value}" for key, value in overrides.items()))
    record()
    begun = time.monotonic()
    try:
        job.figures = _in_a_process(_own(config, sweep, folder), folder / "stdout.txt" if first else Path(os.devnull))
        job.error = None
    except SpecDecError as error:
        job.error = str(error)
        log.error("Job %d failed: %s", number, error)
    job.seconds = time.monotonic() - begun
    record()


def _own(config: Config, sweep: Sweep, folder: Path) -> Config:
    """`config`, writing nothing that another job writes."""
    logger = dict(config.logger)
    if "save_dir" in logger:
        logger["save_dir"] = str(folder)
    if "group" in logger:
        logger |= {"group": logger["group"] or sweep.name, "name": f"{logger.get('name') or config.name}-{folder.name}"}
    if config.task == "generate" and not config.input:
        raise SpecDecError("The jobs of a sweep cannot share standard input. Set input to a file.")
    named = config.output or ("output.txt" if config.task == "generate" else None)
    return replace(config, output_dir=str(folder), output=named and str(folder / Path(named).name), logger=logger)


def _in_a_process(config: Config, stdout: Path) -> dict[str, Any]:
    environment = dict(os.environ)
    if CHECKOUT:  # which need not be installed
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-P", "-m", "specdec.cli.sweeps.worker"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdin is not None and process.stdout is not None
        try:
            with suppress(BrokenPipeError):  # its status will say why
                process.stdin.write(pickle.dumps((config, stdout)))
                process.stdin.flush()
            outcome, code = process.stdout.readline(), process.wait()
        except KeyboardInterrupt:
            process.communicate()  # closes its input, and lets it save
            raise
    result = json.loads(outcome) if outcome.endswith(b"\n") else {}
    if "figures" in result and not code:
        return result["figures"]
    ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
    raise SpecDecError(result.get("error") or f"Its process {ending}.")
