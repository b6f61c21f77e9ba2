"""What a decoder pass costs on this machine, measured once for each network and number of threads."""

import time
from bisect import bisect_left
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from specdec.decoding.runner import Forward
from specdec.models.backends.cuda_graphs import Graph
from specdec.models.devices import upload
from specdec.models.kv_cache import KVCache, StaticKVCache
from specdec.models.transformer import Decoding, Transformer

Pass = Callable[[], Tensor]

_LADDER = (1, 2, 4, 6, 8, 12, 16, 24, 48, 96, 192, 384, 768)  # tokens in a pass
_GPU_LADDER = (1, 24, 192, 768)  # its cost is flat for longer, and each size has a graph to capture
_BUDGET = 0.35  # seconds of measuring
SOURCE_LENGTH = 16


class PassCost:
    """A pass costs by its tokens: flat while reading the weights is the limit, then in proportion.

    `prepare(rows, width)` returns a pass of that size over blank inputs.
    """

    def __init__(self, network: Decoding, prepare: Callable[[int, int], Pass]) -> None:
        self.network, self.prepare = network, prepare
        self._table: dict[Hashable, Graph] = {}
        self._curves: dict[int, list[float]] = {}

    @classmethod
    def of(cls, network: Transformer) -> "PassCost":
        return cls(network, partial(_autoregressive_pass, network))

    @property
    def ladder(self) -> tuple[int, ...]:
        return _LADDER if self.network.device.type == "cpu" else _GPU_LADDER

    def seconds(self, rows: int, width: int) -> float:
        curve, ladder = self.curve(), self.ladder
        tokens = rows * width
        upper = bisect_left(ladder, tokens)
        if upper >= len(curve):  # beyond what there was time to measure: the slope of the last stretch
            lower, upper = max(0, len(curve) - 3), len(curve) - 1
        else:
            lower, upper = max(0, upper - 1), max(1, upper)
        share = (tokens - ladder[lower]) / (ladder[upper] - ladder[lower])
        return curve[lower] + share * (curve[upper] - curve[lower])

    def curve(self) -> list[float]:
        threads = torch.get_num_threads()
        if threads not in self._curves:
            self._curves[threads] = self._measure()
            self._table.clear()
        return self._curves[threads]

    @torch.inference_mode()
    def _measure(self) -> list[float]:
        """Climb the ladder for a third of the budget, then repeat those sizes and keep the best of each."""
        ladder = self.ladder
        curve = [self._time(tokens) for tokens in ladder] if ladder is _GPU_LADDER else []
        begun = time.perf_counter()
        while len(curve) < 2 or (len(curve) < len(ladder) and time.perf_counter() - begun < _BUDGET / 3):
            curve.append(self._time(ladder[len(curve)]))
        for _ in range(4):
            for step, best in enumerate(curve):
                if time.perf_counter() - begun < _BUDGET:
                    curve[step] = min(best, self._time(ladder[step]))
        # Noise only ever adds time, and a wider pass is never cheaper.
        return [min(curve[step:]) for step in range(len(curve))]

    def _time(self, tokens: int) -> float:
        rows, graphs = -(-tokens // 24), self.network.graphs
        run = self.prepare(rows, tokens // rows)
        if graphs is not None:  # a round is replayed, so eager launches would be the wrong cost
            run = partial(graphs.run, self._table, tokens, run)
            run().amax(-1).tolist()
        begun = time.perf_counter()
        run().amax(-1).tolist()  # reading a result back waits for the device
        return time.perf_counter() - begun


def blank_forward(network: Decoding, rows: int, width: int) -> Forward:
    """The decoder's pass over empty caches, to be timed. Repeating it moves no length on."""

    def blank(length: int, columns: int) -> KVCache:
        states, lengths = network.new_cache(rows, columns).states, [length] * rows
        return StaticKVCache(states, upload(lengths, network.device)) if network.graphs else KVCache(states, lengths)

    caches = [blank(SOURCE_LENGTH, SOURCE_LENGTH) if network.decoder.cross else None]
    caches += [blank(0, width)] if network.decoder.causal else []
    return lambda *inputs, counts=None: cast(Any, network).decode(*inputs, *caches)


def _autoregressive_pass(network: Transformer, rows: int, width: int) -> Pass:
    tokens, forward = network.pad([[0] * width] * rows), blank_forward(network, rows, width)
    return lambda: network.logits(forward(tokens))
