"""The command line with a fault put in: `FAULT=<kind> python faulty.py ...`. Ranks that it starts have it too."""

import itertools
import os
import signal

from specdec.cli import main
from specdec.storage import files
from specdec.training.module import Seq2SeqModule

FAULT = os.environ["FAULT"]
_step, _sync, _checkpoints = Seq2SeqModule.training_step, files._sync, itertools.count(1)


def training_step(module, batch):
    if FAULT.endswith(f"-rank-{module.global_rank}") and module.global_step == 3:
        signal.raise_signal(signal.SIGKILL if FAULT.startswith("kill") else signal.SIGTERM)
    return _step(module, batch)


def sync(file):
    if FAULT == "kill-while-saving" and "last.ckpt" in file.name and next(_checkpoints) == 2:
        os.truncate(file, file.stat().st_size // 2)
        signal.raise_signal(signal.SIGKILL)
    _sync(file)


Seq2SeqModule.training_step, files._sync = training_step, sync

if __name__ == "__main__":
    main()
