"""Timing systems fairly: each is warmed up, then they take turns over the same inputs."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from specdec.console import progress

Input = TypeVar("Input")
Output = TypeVar("Output")


@dataclass
class Timed(Generic[Output]):
    outputs: list[Output] = field(default_factory=list)
    seconds: float = 0.0
    each: list[float] = field(default_factory=list)  # for each input, an equal part of its turn's seconds


def take_turns(
    systems: Mapping[str, Callable[[Sequence[Input]], Sequence[Output]]],
    inputs: Sequence[Input],
    turn: int,
    hidden: bool = False,
) -> dict[str, Timed[Output]]:
    """Give every system `turn` inputs at a time, so that a slow spell of the machine falls on all alike.

    A system returns its outputs on the host, so its device has finished when the clock stops.
    """
    results: dict[str, Timed[Output]] = {name: Timed() for name in systems}
    with progress("Decoding", len(inputs), hidden=hidden) as advance:
        for system in systems.values() if inputs else ():
            system([min(inputs, key=len)])  # type: ignore[arg-type]
        for first in range(0, len(inputs), turn):
            share = inputs[first : first + turn]
            for name, system in systems.items():
                begun = time.perf_counter()
                outputs = system(share)
                seconds = time.perf_counter() - begun
                results[name].seconds += seconds
                results[name].each += [seconds / len(share)] * len(share)
                results[name].outputs += outputs
            advance(len(share))
    return results
