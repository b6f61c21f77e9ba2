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
    starts: Tensor | None = None  # (rows,): the tokens that each row has cached
    kv_cache: Tensor | None = None  # (layers, 2, rows, heads, keys, head size)
    lengths: Tensor | None = None  # (rows,)
    source_lengths: Tensor | None = None  # (sources,)
    cross_kv_cache: Tensor | None = None  # (layers, 2, sources, heads, keys, head size)
    each_layer: Tensor | None = None
    segments: Tensor | None = None


class BaseStack(nn.Module):
    """What a `Stack` shares with the faster ones that stand in for it: the shape of its caches."""

    def __init__(self, architecture: Architecture, depth: int, causal: bool, cross: bool) -> None:
        super().__init__()
        self.architecture, self.depth, self.causal, self.cross = architecture, depth, causal, cross

    def new_cache(self, rows: int, capacity: int, dtype: torch.dtype, device: torch.device) -> KVCache:
        shape = (self.depth, 2, rows, self.architecture.heads, capacity, self.architecture.head_size)
        return KVCache(torch.zeros(shape, dtype=dtype, device=device), [0] * rows)

    def remember(self, projected: Tensor, lengths: list[int], encoded: Tensor | None = None) -> KVCache:
        """The cross-attention cache for (rows, source, the keys and values of every layer side by side)."""
        states = projected.unflatten(-1, (self.depth, 2, self.architecture.heads, -1))
        return KVCache(states.permute(2, 3, 0, 4, 1, 5), list(lengths), encoded)


class Stack(BaseStack):
    def __init__(self, architecture: Architecture, depth: int, *, causal: bool, cross: bool) -> None:
        super().__init__(architecture, depth, causal, cross)
        self.layers = nn.ModuleList(Layer(architecture, cross) for _ in range(depth))
        self.norm = make_norm(architecture) if architecture.pre_norm else None
        self.relative = RelativeBias(architecture, causal) if architecture.positions == "relative" else None

    def forward(
        self,
        x: Tensor,
        lengths: list[int] | None = None,
        cross_kv_cache: KVCache | None = None,
        kv_cache: KVCache | None = None,
        each_layer: Tensor | None = None,
        segments: Tensor | None = None,
    ) -> Tensor:
        """Run (rows, tokens, width) through every layer.

        lengths: each row's real tokens. A causal stack needs none, as its padding comes last.
        cross_kv_cache: the sources, one for each row, or for each group of rows that its `readers` count.
        kv_cache: earlier tokens. The new ones are written after them, and the caller moves the lengths on.
        each_layer: added to `x` before every layer.
        segments: (rows, tokens) labels that pack several sequences in a row. Each sees only itself.
        """
        rows, tokens, _ = x.shape
        inputs = Inputs(
            x, lengths=upload(lengths, x.device) if lengths else None, each_layer=each_layer, segments=segments
        )
        if kv_cache is not None:
            starts = kv_cache.lengths[:rows]
            inputs = inputs._replace(
                starts=upload(starts, x.device), kv_cache=kv_cache.view(rows, max(starts) + tokens)
            )
        if cross_kv_cache is not None:
            readers = cross_kv_cache.readers or [1] * rows
            known = cross_kv_cache.lengths[: len(readers)]
            source_lengths, states = upload(known, x.device), cross_kv_cache.view(len(known), max(known))
            if min(readers) < max(readers):  # attention shares a source only among equal groups
                each = upload([source for source, count in enumerate(readers) for _ in range(count)], x.device)
                source_lengths, states = source_lengths[each], states.index_select(2, each)
            inputs = inputs._replace(source_lengths=source_lengths, cross_kv_cache=states)
        return self.run(inputs)

    def run(self, inputs: Inputs) -> Tensor:
        x, starts, kv_cache, lengths, source_lengths, cross_kv_cache, each_layer, segments = inputs
        keys = torch.arange(x.shape[1] if kv_cache is None else kv_cache.shape[4], device=x.device)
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

        own = [None] * self.depth if kv_cache is None else [kv_cache[layer] for layer in range(self.depth)]
        sources: list[Context | None] = [None] * self.depth
        if cross_kv_cache is not None and source_lengths is not None:
            padding = torch.where(_visible(source_lengths, cross_kv_cache.shape[4]), 0.0, -torch.inf).to(x.dtype)
            sources = [Context(padding, layer_states) for layer_states in cross_kv_cache.unbind()]

        for layer, cached, source in zip(self.layers, own, sources, strict=True):
            x = layer(x if each_layer is None else x + each_layer, Context(bias, cached, queries), source)
        return x if self.norm is None else self.norm(x)


def _visible(lengths: Tensor, width: int) -> Tensor:
    """(rows, 1, 1, width), true within each row's length."""
    return torch.arange(width, device=lengths.device) < lengths.view(-1, 1, 1, 1)
