"""Repeated runs of systems that take turns, and the ratios between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.generating import System
from benchmarks.processes import Recipe, take_turns_apart
from specdec.evaluation.timing import interval, take_turns

_BATCHES_A_TURN = 4


@dataclass(frozen=True)
class Runs:
    outputs: list[list[int]]  # of the first
    times: list[list[float]]  # the seconds of each run's turns
    about: str = ""

    @property
    def milliseconds(self) -> float:
        """For each example, in the median run."""
        return 1000 * median(map(sum, self.times)) / len(self.outputs)

    def speed_up(self, baseline: "Runs") -> str:
        """The median of the runs' ratios, and their range. A single run has a 95% interval, given enough turns."""
        ratios = [sum(theirs) / sum(ours) for theirs, ours in zip(baseline.times, self.times, strict=True)]
        if len(ratios) > 1:
            return f"{median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
        half = interval(baseline.times[0], self.times[0])
        return f"{ratios[0]:.2f}×" + ("" if half is None else f" ± {half:.2f}")

    def same_as(self, other: "Runs") -> int:
        return sum(ours == theirs for ours, theirs in zip(self.outputs, other.outputs, strict=True))


def repeat(systems: Mapping[str, System], sources: Sequence[list[int]], batch: int, repeats: int) -> dict[str, Runs]:
    """In this process: for systems that share one pool of threads."""
    runs = [take_turns(systems, sources, _BATCHES_A_TURN * batch) for _ in range(repeats)]
    return {name: Runs(runs[0][name].outputs, [run[name].times for run in runs]) for name in systems}


def repeat_apart(
    recipes: Mapping[str, Recipe], warm_up: Sequence[list[int]], sources: Sequence[list[int]], batch: int, repeats: int
) -> dict[str, Runs]:
    """Each run has new processes, so that no system is timed on a source that it may remember."""
    size = _BATCHES_A_TURN * batch
    shares = [sources[first : first + size] for first in range(0, len(sources), size)]
    runs = [take_turns_apart(recipes, [warm_up, *shares]) for _ in range(repeats)]
    return {
        name: Runs(
            [output for turn in first.turns[1:] for output in turn.output],
            [[turn.seconds for turn in run[name].turns[1:]] for run in runs],
            first.about,
        )
        for name, first in runs[0].items()
    }
