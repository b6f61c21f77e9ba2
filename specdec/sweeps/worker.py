"""The process of one job. `jobs.py` starts it with two files: its config, and where to put its outcome."""

import os
import pickle
import signal
import sys
import threading
from pathlib import Path

from specdec.errors import SpecDecError
from specdec.storage.records import write_record
from specdec.sweeps.jobs import FORMAT_VERSION
from specdec.tasks.dispatch import run_task


def main(request: Path, outcome: Path) -> None:
    threading.Thread(target=_end_with_the_sweep, daemon=True).start()
    try:
        write_record(outcome, {"figures": run_task(pickle.loads(request.read_bytes()))}, FORMAT_VERSION)
    except KeyboardInterrupt:
        sys.exit(130)
    except SpecDecError as error:
        write_record(outcome, {"error": str(error)}, FORMAT_VERSION)
        sys.exit(1)
    except Exception as error:
        write_record(outcome, {"error": f"{type(error).__name__}: {error}"}, FORMAT_VERSION)
        raise


def _end_with_the_sweep() -> None:
    """Standard input is a pipe that nothing is written to. It closes when the sweep ends, however that happens."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
