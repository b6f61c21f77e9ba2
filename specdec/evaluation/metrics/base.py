"""What a metric is. The built-in ones and a user's own are called in the same way."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Protocol

References = list[list[str]]  # for each example, one or more


@dataclass(frozen=True)
class Score:
    """One figure. With each example's statistics it can be resampled, and so tested for significance."""

    value: float
    statistics: Sequence[Sequence[float]] | None = None  # (examples, counts)
    from_totals: Callable[[Any], float] | None = None  # the figure, from the sums of those counts

    @classmethod
    def mean(cls, values: Sequence[float]) -> "Score":
        return cls(fmean(values), [(value, 1) for value in values], lambda totals: totals[0] / totals[1])


Value = float | Sequence[float] | Score  # of the corpus; or one for each example, whose mean counts


class Metric(Protocol):
    """Scores outputs, with one figure or with several by name.

    It is given the `sources` too if it has a parameter of that name. It may have the attributes `name` (of its one
    figure), `signature` (how it scores) and `lower_is_better`.
    """

    def __call__(self, outputs: list[str], references: References) -> Value | Mapping[str, Value]: ...
