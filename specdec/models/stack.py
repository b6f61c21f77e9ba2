"""A stack of layers: an encoder or a decoder. Its masks and positions all come from lengths."""

import torch
from torch import Tensor, nn

from specdec.models.architecture import Architecture
from specdec.models.devices import upload
from specdec.models.kv_cache import KVCache
from specdec.models.layers import Context, Layer, make_norm
from specdec.models.layout import Layout
from specdec.models.positions import RelativeBias


class BaseStack(nn.Module):
    """What a `Stack` shares with the native one that stands in for it: the shape of its caches.

    masks: in a causal stack that drafts a block in one pass, the last tokens of each row, which all see each other.
    """

    def __init__(self, architecture: Architecture, depth: int, causal: bool, cross: bool, masks: int) -> None:
        super().__init__()
        self.masks = masks
        self.architecture, self.depth, self.causal, self.cross = architecture, depth, causal, cross

    def cache_shape(self, rows: int, capacity: int) -> tuple[int, ...]:
        return self.depth, 2, rows, self.architecture.heads, capacity, self.architecture.head_size

    def new_cache(self, rows: int, capacity: int, dtype: torch.dtype, device: torch.device) -> KVCache:
        return KVCache(torch.zeros(self.cache_shape(rows, capacity), dtype=dtype, device=device), [0] * rows)

    def remember(self, projected: Tensor, lengths: list[int], encoded: Tensor | None = None) -> KVCache:
        """The cross-attention cache for (rows, source, the keys and values of every layer side by side)."""
        states = projected.unflatten(-1, (self.depth, 2, self.architecture.heads, -1))
        return KVCache(states.permute(2, 3, 0, 4, 1, 5), list(lengths), encoded)


class Stack(BaseStack):
    def __init__(self, architecture: Architecture, depth: int, *, causal: bool, cross: bool, masks: int = 0) -> None:
        super().__init__(architecture, depth, causal, cross, masks)
        self.layers = nn.ModuleList(Layer(architecture, cross) for _ in range(depth))
        self.norm = make_norm(architecture) if architecture.pre_norm else None
        self.relative = RelativeBias(architecture, causal) if architecture.positions == "relative" else None

    def forward(
        self,
        x: Tensor,
        lengths: list[int] | Tensor | None = None,
        cross_kv_cache: KVCache | None = None,
        kv_cache: KVCache | None = None,
        each_layer: Tensor | None = None,
        layout: Layout | None = None,
    ) -> Tensor:
        """Run (rows, tokens, width) through every layer.

        lengths: each row's real tokens, before any masks. Other causal stacks need none, as padding comes last.
        cross_kv_cache: the sources, one for each row, or for each group of rows that its `readers` count.
        kv_cache: earlier tokens. The new ones are written after them, and the caller moves the lengths on.
        each_layer: added to `x` before every layer.
        layout: in place of `lengths`, for rows that pack several blocks.
        """
        rows, tokens, _ = x.shape
        starts, cached = (None, None) if kv_cache is None else kv_cache.before(rows, tokens)
        keys = torch.arange(tokens if cached is None else cached.shape[4], device=x.device)
        queries = keys[None, :tokens] if starts is None else keys[:tokens] + starts[:, None]
        distances = keys - queries[..., None]  # (rows or 1, queries, keys)
        if layout is not None:
            distances = layout.positions[:, None, :] - layout.positions[..., None]
            visible = layout.visible(self.causal)[:, None]
        elif self.masks:
            assert lengths is not None
            first = (upload(lengths, x.device)[:, None] + queries[:, :1])[..., None]  # of each row's masks
            visible = ((distances <= 0) | (queries[..., None] >= first) & (keys < first + self.masks))[:, None]
        elif self.causal:
            visible = (distances <= 0)[:, None]
        else:
            assert lengths is not None
            visible = _visible(upload(lengths, x.device), len(keys))
        bias = torch.where(visible, 0.0 if self.relative is None else self.relative(distances), -torch.inf)
        bias = bias.to(x.dtype).contiguous()  # or a GPU's fused attention would not take it

        own = [None] * self.depth if cached is None else [cached[layer] for layer in range(self.depth)]
        sources: list[Context | None] = [None] * self.depth
        if cross_kv_cache is not None:
            source_lengths, states = cross_kv_cache.sources(rows)
            padding = torch.where(_visible(source_lengths, states.shape[4]), 0.0, -torch.inf).to(x.dtype)
            sources = [Context(padding, layer_states) for layer_states in states.unbind()]

        for layer, layer_states, source in zip(self.layers, own, sources, strict=True):
            x = layer(x if each_layer is None else x + each_layer, Context(bias, layer_states, queries), source)
        return x if self.norm is None else self.norm(x)


def _visible(lengths: Tensor, width: int) -> Tensor:
    """(rows, 1, 1, width), true within each row's length."""
    return torch.arange(width, device=lengths.device) < lengths.view(-1, 1, 1, 1)
