import itertools
import os
import signal
import subprocess
import sys

import pytest

from specdec.data.parallel import parallel_map
from specdec.errors import SpecDecError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux alone")


def test_workers_keep_the_order():
    numbers, pids = zip(*parallel_map(lambda number: (number, os.getpid()), range(100), 2), strict=True)
    assert numbers == tuple(range(100))
    assert os.getpid() not in pids


def test_the_stream_is_not_read_far_ahead():
    items = itertools.count()
    assert list(itertools.islice(parallel_map(abs, items, 2), 50)) == list(range(50))
    assert next(items) < 60


def test_a_worker_that_dies_ends_the_work():
    with pytest.raises(SpecDecError, match="A worker was killed"):
        list(parallel_map(lambda number: os._exit(1) if number == 20 else number, range(100), 2))


def test_workers_end_with_a_parent_that_is_killed():
    program = """
import itertools, os, signal
from specdec.data.parallel import parallel_map
for _ in parallel_map(abs, itertools.count(), 3):
    os.kill(os.getpid(), signal.SIGKILL)
"""
    # The workers hold the pipe open, so this returns only when they have gone.
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120).returncode == -signal.SIGKILL
    )
