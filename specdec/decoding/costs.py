"""What a decoder pass costs on this machine, measured once for each network and number of threads."""

import time
from bisect import bisect_left

import torch

from specdec.models.checkpoint import Network
from specdec.models.transformer import Transformer

_LADDER = (1, 2, 4, 6, 8, 12, 16, 24, 48, 96, 192, 384, 768)  # tokens in a pass
_BUDGET = 0.35  # seconds of measuring
_SOURCE_LENGTH = 16


class PassCost:
    """A pass costs by its tokens: flat while reading the weights is the limit, then in proportion."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._curves: dict[int, list[float]] = {}

    def seconds(self, rows: int, width: int) -> float:
        curve = self.curve()
        tokens = rows * width
        upper = bisect_left(_LADDER, tokens)
        if upper >= len(curve):  # beyond what there was time to measure: the slope of the last stretch
            lower, upper = max(0, len(curve) - 3), len(curve) - 1
        else:
            lower, upper = max(0, upper - 1), max(1, upper)
        share = (tokens - _LADDER[lower]) / (_LADDER[upper] - _LADDER[lower])
        return curve[lower] + share * (curve[upper] - curve[lower])

    def curve(self) -> list[float]:
        threads = torch.get_num_threads()
        if threads not in self._curves:
            self._curves[threads] = self._measure()
        return self._curves[threads]

    @torch.inference_mode()
    def _measure(self) -> list[float]:
        """Climb the ladder for a third of the budget, then repeat those rungs and keep the best of each."""
        begun = time.perf_counter()
        curve: list[float] = []
        while len(curve) < 2 or (len(curve) < len(_LADDER) and time.perf_counter() - begun < _BUDGET / 3):
            curve.append(self._time(_LADDER[len(curve)]))
        for _ in range(4):
            for rung, best in enumerate(curve):
                if time.perf_counter() - begun < _BUDGET:
                    curve[rung] = min(best, self._time(_LADDER[rung]))
        # Noise only ever adds time, and a wider pass is never cheaper.
        return [min(curve[rung:]) for rung in range(len(curve))]

    def _time(self, tokens: int) -> float:
        network = self.network
        rows = -(-tokens // 24)
        inputs = network.pad([[0] * (tokens // rows)] * rows)
        memory, past = network.new_cache(rows, _SOURCE_LENGTH), network.new_cache(rows, inputs.shape[1])
        memory.lengths[:] = [_SOURCE_LENGTH] * rows
        memory.reserve(_SOURCE_LENGTH)
        past.reserve(inputs.shape[1])
        begun = time.perf_counter()
        if isinstance(network, Transformer):
            hidden = network.decode(inputs, memory, past)
        else:
            source = network.pad([[0] * _SOURCE_LENGTH] * rows)
            hidden = network.decode(inputs, [inputs.shape[1]] * rows, source, memory)
        network.logits(hidden).amax(-1).tolist()  # reading a result back waits for the device
        return time.perf_counter() - begun
