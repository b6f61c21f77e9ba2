"""Running estimates of the chance that a drafted token is kept, given that those before it were."""

_LEVELS = 10  # of confidence
_POSITIONS = 3  # the first, the second, and all later ones
_WINDOW = 200  # observations that an estimate remembers, roughly


class _Estimate:
    def __init__(self, prior: float) -> None:
        self.value, self._weight = prior, 6

    def record(self, kept: bool) -> None:
        self._weight = min(self._weight + 1, _WINDOW)
        self.value += (kept - self.value) / self._weight


class Acceptance:
    def __init__(self) -> None:
        self._by_position = [_Estimate(0.7) for _ in range(_POSITIONS)]
        self._by_confidence = [_Estimate((level + 0.5) / _LEVELS) for level in range(_LEVELS)]

    def at(self, position: int) -> float:
        """Before the token is drafted: by its position in the block."""
        return self._by_position[min(position, _POSITIONS - 1)].value

    def given(self, confidence: float) -> float:
        """Once it is drafted: by how tokens of that confidence have really fared."""
        return self._level(confidence).value

    @property
    def by_confidence(self) -> list[float]:
        return [estimate.value for estimate in self._by_confidence]

    def record(self, outcomes: list[bool], confidence: list[float] | None) -> None:
        """Learn from one block, up to its first rejection."""
        for position, kept in enumerate(outcomes):
            self._by_position[min(position, _POSITIONS - 1)].record(kept)
            if confidence is not None:
                self._level(confidence[position]).record(kept)

    def _level(self, confidence: float) -> _Estimate:
        return self._by_confidence[int(min(confidence * _LEVELS, _LEVELS - 1)) if confidence > 0 else 0]  # NaN too
