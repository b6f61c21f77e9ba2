"""Time and peak memory of task=generate with the toy pair (`make toy`), over 10,000 lines and over 100,000."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from specdec.data.corpora.toy import toy_root
from specdec.data.formats.lines import read_lines
from specdec.evaluation.reports.tables import print_table


def measure(count: int, folder: Path) -> tuple[float, float]:
    """Seconds and MiB."""
    source, target = folder / "sources", folder / "outputs"
    lines = itertools.islice(itertools.cycle(read_lines(toy_root() / "toy" / "train.src")), count)
    source.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    arguments = ["experiment=toy_eval", "task=generate", f"input={source}", f"output={target}", *sys.argv[1:]]
    begun = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, "run.py", *arguments]).pid, 0)
    seconds = time.perf_counter() - begun
    if status or sum(1 for _ in read_lines(target)) != count:
        sys.exit("task=generate failed.")
    return seconds, usage.ru_maxrss / 1024


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        results = {count: measure(count, Path(temporary)) for count in (1, 10_000, 100_000)}
    print_table(
        ["lines", "seconds", "less those for one line", "peak MiB"],
        ([f"{n:,}", f"{s:.1f}", f"{s - results[1][0]:.1f}", f"{peak:.0f}"] for n, (s, peak) in results.items()),
    )
