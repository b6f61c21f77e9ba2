"""A stack of layers as CUDA graphs: one launch for a pass, where PyTorch would make hundreds.

A graph replays fixed shapes at fixed addresses. So a pass is padded to the next bucket in a ladder of sizes, its
lengths are copied into tensors that the graph owns, and caches come from a pool that hands the same memory out
again. A graph is captured when its bucket is first needed.
"""

import logging
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.models.devices import full_precision, upload
from specdec.models.kv_cache import KVCache, bucket
from specdec.models.stack import BaseStack, Inputs, Stack

log = logging.getLogger(__name__)

Step = Callable[[], Tensor]

_MOST_TOKENS = 1024  # in a pass; a larger one keeps a GPU busy with no graph
_MOST_GRAPHS = 256
_SPARE_CACHES = 16
_SPARE = 4 << 30  # bytes of them
_SLACK = 16  # columns past a cache's capacity, for the padding of its last pass
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}  # of the largest output
_lock = threading.RLock()  # graphs share their scratch memory, so one runs at a time


def _columns(size: int) -> int:
    """A coarser ladder for keys, of which a few more cost little."""
    return max(64, 1 << (size - 1).bit_length())


class CudaCapture:
    """Turns a step into a function that replays it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._pool, self._stream = device, torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self._first: torch.cuda.CUDAGraph | None = None  # kept, since a pool ends with its last graph

    def __call__(self, step: Step) -> Step:
        graph, ours = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        self._stream.wait_stream(ours)
        with torch.cuda.stream(self._stream):
            step()  # libraries allocate their workspaces on first use, which a capture forbids
        ours.wait_stream(self._stream)
        with torch.cuda.device(self.device), torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
            output = step()
        self._first = self._first or graph

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


class _Graph(NamedTuple):
    inputs: Inputs
    numbers: Tensor  # (3, rows): the starts, lengths and source lengths in `inputs`, so that one copy sets all
    replay: Step


class GraphedStack(BaseStack):
    """Stands in for a `Stack`, which runs whatever no graph fits. For inference only."""

    def __init__(self, stack: Stack, capture: Callable[[Step], Step]) -> None:
        super().__init__(stack.architecture, stack.depth, stack.causal, stack.cross)
        self.stack, self.capture = stack, capture
        self.working = True
        self._graphs: OrderedDict[tuple[object, ...], _Graph] = OrderedDict()
        self._pooled: dict[int, Tensor] = {}  # by address, oldest first
        self._idle: deque[int] = deque()

    def new_cache(self, rows: int, capacity: int, dtype: torch.dtype, device: torch.device) -> KVCache:
        size = (bucket(rows), _columns(capacity + _SLACK))
        with _lock, torch.inference_mode(False):
            idle = set(self._idle.copy())
            # Always the oldest that fits: calls that ask in the same order then find their graphs again.
            fitting = (states for at, states in self._pooled.items() if at in idle and states.shape[2:5:2] == size)
            states = next(fitting, None)
            if states is None:
                self._shrink_pool()
                states = super().new_cache(*size, dtype, device).states
                self._pooled[states.data_ptr()] = states
            else:
                self._idle.remove(states.data_ptr())
        cache = KVCache(states, [0] * rows)
        weakref.finalize(cache, self._idle.append, states.data_ptr())
        return cache

    def _shrink_pool(self) -> None:
        while len(idle := self._idle.copy()) > _SPARE_CACHES or sum(self._pooled[n].nbytes for n in idle) > _SPARE:
            address = self._idle.popleft()
            del self._pooled[address]
            for key in [key for key in self._graphs if address in key]:
                del self._graphs[key]

    @torch.inference_mode()
    def forward(
        self,
        x: Tensor,
        lengths: list[int] | None = None,
        cross_kv_cache: KVCache | None = None,
        kv_cache: KVCache | None = None,
        each_layer: Tensor | None = None,
        segments: None = None,
    ) -> Tensor:
        with _lock:
            output = self._replay(x, lengths, cross_kv_cache, kv_cache, each_layer) if self.working else None
        return self.stack(x, lengths, cross_kv_cache, kv_cache, each_layer) if output is None else output

    def _replay(
        self,
        x: Tensor,
        lengths: list[int] | None,
        cross_kv_cache: KVCache | None,
        kv_cache: KVCache | None,
        each_layer: Tensor | None,
    ) -> Tensor | None:
        rows, tokens, _ = x.shape
        group, *unequal = set(cross_kv_cache.readers or [1]) if cross_kv_cache else [1]
        if unequal:
            return None
        starts = kv_cache.lengths[:rows] if kv_cache else []
        source_lengths = cross_kv_cache.lengths[: rows // group] if cross_kv_cache else []
        sources, width = bucket(rows // group), bucket(tokens)
        if kv_cache:  # beams come in groups, which the ladder of its rows knows nothing of
            sources = min(sources, kv_cache.states.shape[2] // group)
        keys, source_keys = _columns(max(starts, default=0) + width), _columns(max(source_lengths, default=1))
        caches = [(cache, columns) for cache, columns in ((kv_cache, keys), (cross_kv_cache, source_keys)) if cache]
        if sources * group * width > _MOST_TOKENS or not all(
            cache.states.data_ptr() in self._pooled and columns <= cache.capacity for cache, columns in caches
        ):
            return None

        # Spare rows and tokens write only where no length reaches, and each spare row has one key to look at.
        padded = sources * group
        parts = ((starts, 0), (lengths or [tokens] * rows, 1), (source_lengths, 1))
        numbers = upload([[*values, *[spare] * (padded - len(values))] for values, spare in parts], x.device)
        key = (sources, group, width, keys, source_keys, each_layer is None, *(c.states.data_ptr() for c, _ in caches))
        if key not in self._graphs:
            blank = x.new_zeros(padded, width, x.shape[2])
            inputs = Inputs(blank, lengths=numbers[1], each_layer=None if each_layer is None else blank.clone())
            if kv_cache:
                inputs = inputs._replace(starts=numbers[0], kv_cache=kv_cache.view(padded, keys))
            if cross_kv_cache:
                inputs = inputs._replace(
                    source_lengths=numbers[2, :sources], cross_kv_cache=cross_kv_cache.view(sources, source_keys)
                )
            try:
                with full_precision(x.device):  # a graph keeps the arithmetic that it was captured with
                    self._graphs[key] = _Graph(inputs, numbers, self.capture(lambda: self.stack.run(inputs)))
            except RuntimeError as error:
                self._give_up(f"capturing one failed ({str(error).splitlines()[0]})")
                return None
            if len(self._graphs) > _MOST_GRAPHS:
                self._graphs.popitem(last=False)

        self._graphs.move_to_end(key)
        graph = self._graphs[key]
        graph.numbers.copy_(numbers)
        graph.inputs.x[:rows, :tokens] = x
        if graph.inputs.each_layer is not None and each_layer is not None:
            graph.inputs.each_layer[:rows, :tokens] = each_layer
        return graph.replay()[:rows, :tokens].clone()

    @torch.inference_mode()
    def check(self, dtype: torch.dtype, device: torch.device) -> None:
        """Hold one graph against the eager stack, on two sets of inputs and lengths."""
        generator = torch.Generator().manual_seed(0)

        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

        stack = self.stack
        cross_kv_cache, kv_cache = (
            self.new_cache(2, 8, dtype, device) if has else None for has in (stack.cross, stack.causal)
        )
        for lengths in ([3, 3], [1, 2]):
            for cache in filter(None, (cross_kv_cache, kv_cache)):
                cache.view(2, 8).copy_(noise(*cache.view(2, 8).shape))
                cache.lengths[:] = lengths
            arguments = (noise(2, 3, self.architecture.width), lengths, cross_kv_cache, kv_cache)
            with full_precision(device):
                replayed, eager = self(*arguments), stack(*arguments)
            if self.working and not (replayed - eager).abs().max() <= _TOLERANCE[dtype] * eager.abs().max():
                self._give_up("a captured step differs from the eager one")

    def _give_up(self, reason: str) -> None:
        log.warning("No CUDA graphs: %s. Decoding goes on without them, more slowly.", reason)
        self.working = False
        self._graphs.clear()
