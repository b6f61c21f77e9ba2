"""Running a job in a process of its own, so that a crash, a leak or an open W&B run ends with it."""

import json
import os
import pickle
import signal
import sys
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen

from specdec.cluster.signals import StopSignals
from specdec.config import Config
from specdec.errors import SpecDecError
from specdec.installation import CHECKOUT


def run_apart(config: Config, stdout: Path) -> dict[str, float]:
    """The job's figures. A signal to stop is passed on, and takes effect here once the job has saved and ended."""
    environment = dict(os.environ)
    if CHECKOUT:  # which need not be installed
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-P", "-m", "specdec.cli.sweeps.worker"]
    with Popen(command, stdin=PIPE, stdout=PIPE, env=environment) as process:
        assert process.stdin is not None and process.stdout is not None
        signals = StopSignals(react=process.terminate)
        signals.hold()
        try:
            with suppress(BrokenPipeError):  # its status will say why
                process.stdin.write(pickle.dumps((config, stdout)))
                process.stdin.flush()
            outcome, code = process.stdout.readline(), process.wait()
        except KeyboardInterrupt:
            process.communicate()  # closes its input, and lets it save
            raise
        finally:
            _release(signals)
    if signals.received:
        raise Stopped(128 + signals.received[0])
    result = json.loads(outcome) if outcome.endswith(b"\n") else {}
    if "figures" in result and not code:
        return result["figures"]
    ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
    raise SpecDecError(result.get("error") or f"Its process {ending}.")


class Stopped(SystemExit):
    """The job was asked to stop. It has no outcome: were it given one, submitit would take the job for finished."""


def _release(signals: StopSignals) -> None:
    try:
        signals.release()
    except RuntimeError as error:  # submitit's, when the job has used up its requeues
        raise SpecDecError(f"{error} The same command goes on.") from error
