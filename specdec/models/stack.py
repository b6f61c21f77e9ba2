"""A stack of layers: an encoder or a decoder. Its masks and positions all come from lengths."""

import torch
from torch import Tensor, nn

from specdec.models.architecture import Architecture
from specdec.models.cache import Cache
from specdec.models.layers import Context, Layer, make_norm
from specdec.models.positions import RelativeBias


class Stack(nn.Module):
    def __init__(self, architecture: Architecture, depth: int, *, causal: bool, cross: bool) -> None:
        super().__init__()
        self.architecture, self.causal = architecture, causal
        self.layers = nn.ModuleList(Layer(architecture, cross) for _ in range(depth))
        self.norm = make_norm(architecture) if architecture.pre_norm else None
        self.relative = RelativeBias(architecture, causal) if architecture.positions == "relative" else None

    def forward(
        self,
        x: Tensor,
        lengths: list[int] | None = None,
        memory: Cache | None = None,
        past: Cache | None = None,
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
        queries = keys = torch.arange(tokens, device=x.device)
        queries = queries[None]
        own: list[Tensor | None] = [None] * len(self.layers)
        if past is not None:
            width = max(past.lengths[:rows]) + tokens
            past.reserve(width)
            own = list(past.states[:, :, :rows, :, :width])
            queries = queries + torch.tensor(past.lengths[:rows], device=x.device)[:, None]
            keys = torch.arange(width, device=x.device)

        distances = keys - queries[..., None]  # (rows or 1, queries, keys)
        if self.causal:
            visible = (distances <= 0)[:, None]
        elif segments is not None:
            visible = (segments[:, :, None] == segments[:, None, :])[:, None]
        else:
            visible = _visible(lengths or [tokens], tokens, x.device)
        bias = torch.where(visible, 0.0 if self.relative is None else self.relative(distances), -torch.inf)
        bias = bias.to(x.dtype)

        sources: list[Context | None] = [None] * len(self.layers)
        if memory is not None:
            source_lengths = memory.lengths[: rows // rows_per_source(memory, past)]
            padding = torch.where(_visible(source_lengths, max(source_lengths), x.device), 0.0, -torch.inf)
            states = memory.states[:, :, : len(source_lengths), :, : max(source_lengths)]
            sources = [Context(padding.to(x.dtype), layer_states) for layer_states in states]

        for layer, layer_past, source in zip(self.layers, own, sources, strict=True):
            x = layer(x if each_layer is None else x + each_layer, Context(bias, layer_past, queries), source)
        return x if self.norm is None else self.norm(x)


def rows_per_source(memory: Cache, past: Cache | None) -> int:
    return 1 if past is None else len(past.lengths) // len(memory.lengths)


def _visible(lengths: list[int], width: int, device: torch.device) -> Tensor:
    """(rows, 1, 1, width), true within each row's length."""
    return torch.arange(width, device=device) < torch.tensor(lengths, device=device).view(-1, 1, 1, 1)
