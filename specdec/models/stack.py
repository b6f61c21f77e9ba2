"""A stack of layers: an encoder or a decoder. Its masks and positions all come from lengths."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from specdec.models.architecture import Architecture
from specdec.models.devices import upload
from specdec.models.kv_cache import KVCache
from specdec.models.layers import Context, Layer, make_norm
from specdec.models.positions import RelativeBias


class Inputs(NamedTuple):
    """All that a pass reads, as tensors. Only their shapes steer it, so it can be captured and replayed."""

    x: Tensor  # (rows, tokens, width)
    starts: Tensor | None = None  # (rows,): the length of each row's past
    past: Tensor | None = None  # (layers, 2, rows, heads, keys, head size)
    lengths: Tensor | None = None  # (rows,)
    source_lengths: Tensor | None = None  # (sources,)
    memory: Tensor | None = None  # (layers, 2, sources, heads, keys, head size)
    each_layer: Tensor | None = None
    segments: Tensor | None = None


class BaseStack(nn.Module):
    """What a `Stack` shares with the faster ones that stand in for it: the shape of its caches."""

    def __init__(self, architecture: Architecture, depth: int) -> None:
        super().__init__()
        self.architecture, self.depth = architecture, depth

    def new_cache(self, rows: int, capacity: int, dtype: torch.dtype, device: torch.device) -> KVCache:
        shape = (self.depth, 2, rows, self.architecture.heads, capacity, self.architecture.head_size)
        return KVCache(torch.empty(shape, dtype=dtype, device=device), [0] * rows)

    def remember(self, projected: Tensor, lengths: list[int], encoded: Tensor | None = None) -> KVCache:
        """A memory of (rows, source, the keys and values of every layer side by side)."""
        states = projected.unflatten(-1, (self.depth, 2, self.architecture.heads, -1))
        return KVCache(states.permute(2, 3, 0, 4, 1, 5), list(lengths), projected.shape[1], encoded)


class Stack(BaseStack):
    def __init__(self, architecture: Architecture, depth: int, *, causal: bool, cross: bool) -> None:
        super().__init__(architecture, depth)
        self.causal, self.cross = causal, cross
        self.layers = nn.ModuleList(Layer(architecture, cross) for _ in range(depth))
        self.norm = make_norm(architecture) if architecture.pre_norm else None
        self.relative = RelativeBias(architecture, causal) if architecture.positions == "relative" else None

    def forward(
        self,
        x: Tensor,
        lengths: list[int] | None = None,
        memory: KVCache | None = None,
        past: KVCache | None = None,
        each_layer: Tensor | None = None,
        segments: Tensor | None = None,
    ) -> Tensor:
        """Run (rows, tokens, width) through every layer.

        lengths: each row's real tokens. A causal stack needs none, as its padding comes last.
        memory: the sources, one for each row, or for each group of `len(past.lengths) / len(memory.lengths)`.
        past: earlier tokens. The new ones are written after them, and the caller moves the lengths on.
        each_layer: added to `x` before every layer.
        segments: (rows, tokens) labels that pack several sequences in a row. Each sees only itself.
        """
        rows, tokens, _ = x.shape
        inputs = Inputs(
            x, lengths=upload(lengths, x.device) if lengths else None, each_layer=each_layer, segments=segments
        )
        if past is not None:
            starts = past.lengths[:rows]
            inputs = inputs._replace(starts=upload(starts, x.device), past=past.view(rows, max(starts) + tokens))
        if memory is not None:
            known = memory.lengths[: rows // rows_per_source(memory, past)]
            inputs = inputs._replace(source_lengths=upload(known, x.device), memory=memory.view(len(known), max(known)))
        return self.run(inputs)

    def run(self, inputs: Inputs) -> Tensor:
        x, starts, past, lengths, source_lengths, memory, each_layer, segments = inputs
        keys = torch.arange(x.shape[1] if past is None else past.shape[4], device=x.device)
        queries = keys[None, : x.shape[1]] if starts is None else keys[: x.shape[1]] + starts[:, None]
        distances = keys - queries[..., None]  # (rows or 1, queries, keys)
        if self.causal:
            visible = (distances <= 0)[:, None]
        elif segments is not None:
            visible = (segments[:, :, None] == segments[:, None, :])[:, None]
        else:
            assert lengths is not None
            visible = _visible(lengths, len(keys))
        bias = torch.where(visible, 0.0 if self.relative is None else self.relative(distances), -torch.inf)
        bias = bias.to(x.dtype).contiguous()  # or a GPU's fused attention would not take it

        own = [None] * self.depth if past is None else [past[layer] for layer in range(self.depth)]
        sources: list[Context | None] = [None] * self.depth
        if memory is not None and source_lengths is not None:
            padding = torch.where(_visible(source_lengths, memory.shape[4]), 0.0, -torch.inf).to(x.dtype)
            sources = [Context(padding, layer_states) for layer_states in memory.unbind()]

        for layer, layer_past, source in zip(self.layers, own, sources, strict=True):
            x = layer(x if each_layer is None else x + each_layer, Context(bias, layer_past, queries), source)
        return x if self.norm is None else self.norm(x)


def rows_per_source(memory: KVCache, past: KVCache | None) -> int:
    return 1 if past is None else len(past.lengths) // len(memory.lengths)


def _visible(lengths: Tensor, width: int) -> Tensor:
    """(rows, 1, 1, width), true within each row's length."""
    return torch.arange(width, device=lengths.device) < lengths.view(-1, 1, 1, 1)
