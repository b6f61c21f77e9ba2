"""Repeated runs of systems that take turns, and the ratios between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.peers import System
from specdec.evaluation.timing import take_turns


@dataclass(frozen=True)
class Runs:
    outputs: list[list[int]]  # of the first
    seconds: list[float]

    @property
    def milliseconds(self) -> float:
        """For each example, in the median run."""
        return 1000 * median(self.seconds) / len(self.outputs)

    def speed_up(self, baseline: "Runs") -> str:
        """The median of the runs' ratios, and their range."""
        ratios = [theirs / ours for theirs, ours in zip(baseline.seconds, self.seconds, strict=True)]
        return f"{median(ratios):.2f}×" + (f" ({min(ratios):.2f}–{max(ratios):.2f})" if len(ratios) > 1 else "")

    def same_as(self, other: "Runs") -> int:
        return sum(ours == theirs for ours, theirs in zip(self.outputs, other.outputs, strict=True))


def repeat(systems: Mapping[str, System], sources: Sequence[list[int]], batch: int, repeats: int) -> dict[str, Runs]:
    runs = [take_turns(systems, sources, 4 * batch) for _ in range(repeats)]
    return {name: Runs(runs[0][name].outputs, [run[name].seconds for run in runs]) for name in systems}
