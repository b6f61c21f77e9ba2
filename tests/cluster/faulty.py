"""The command line with a fault put in: `FAULT=<kind> python faulty.py ...`. Ranks that it starts have it too."""

import itertools
import os
import signal

from specdec.cli import main
from specdec.training.module import Seq2SeqModule

FAULT = os.environ["FAULT"]
_step, _fsync, _checkpoints = Seq2SeqModule.training_step, os.fsync, itertools.count(1)


def training_step(module, batch):
    if FAULT.endswith(f"-rank-{module.global_rank}") and module.global_step == 3:
        signal.raise_signal(signal.SIGKILL if FAULT.startswith("kill") else signal.SIGTERM)
    return _step(module, batch)


def fsync(file):
    if FAULT == "kill-while-saving" and next(_checkpoints) == 2:
        os.ftruncate(file, os.fstat(file).st_size // 2)
        signal.raise_signal(signal.SIGKILL)
    _fsync(file)


Seq2SeqModule.training_step, os.fsync = training_step, fsync

if __name__ == "__main__":
    main()
