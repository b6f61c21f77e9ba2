"""A stack of layers as one native call."""

import ctypes
from array import array
from itertools import accumulate

import torch
from torch import Tensor, nn

from specdec.models.architecture import ACTIVATIONS
from specdec.models.backends.native.build import library
from specdec.models.backends.native.linear import LinearStruct, NativeLinear, address, on_huge_pages
from specdec.models.kv_cache import KVCache
from specdec.models.layers import Attention, FeedForward
from specdec.models.stack import BaseStack, Stack


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Norm(ctypes.Structure):
    _fields_ = _fields(ctypes.c_void_p, "gain shift")


class _Sublayer(ctypes.Structure):
    _fields_ = _fields(_Norm, "norm") + _fields(LinearStruct, "input output")


class _Stack(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_void_p, "sublayers"),
        *_fields(_Norm, "last"),
        *_fields(ctypes.c_void_p, "relative"),
        *_fields(ctypes.c_int64, "reach depth width heads head_size cross causal pre_norm activation gated"),
        *_fields(ctypes.c_double, "epsilon attention_scale"),
    )


class NativeStack(BaseStack):
    """Stands in for a `Stack` whose linear layers are native already. For inference only."""

    def __init__(self, stack: Stack) -> None:
        super().__init__(stack.architecture, stack.depth, stack.causal, stack.cross)
        self._library = library()
        self.stack = stack  # owns the weights that the structures point to
        shape = stack.architecture
        parts = [part for part in stack.modules() if isinstance(part, Attention | FeedForward)]
        self._sublayers = (_Sublayer * len(parts))(
            *(_Sublayer(_norm(part.norm), _linear(part.input), _linear(part.output)) for part in parts)
        )
        relative = stack.relative
        self._relative = None if relative is None else relative.weight.detach()[relative.buckets].T.contiguous()
        self._struct = _Stack(
            sublayers=ctypes.addressof(self._sublayers),
            last=_norm(stack.norm),
            relative=address(self._relative),
            reach=shape.relative_distance,
            depth=len(stack.layers),
            width=shape.width,
            heads=shape.heads,
            head_size=shape.head_size,
            cross=self.cross,
            causal=self.causal,
            pre_norm=shape.pre_norm,
            activation=ACTIVATIONS.index(shape.activation),
            gated=shape.gated,
            epsilon=shape.norm_epsilon,
            attention_scale=shape.attention_scale,
        )

    def new_cache(self, rows: int, capacity: int, dtype: torch.dtype, device: torch.device) -> KVCache:
        """One row is faster on huge pages, since a pass reads a little of every head. A batch is slower there."""
        states = torch.empty(self.cache_shape(rows, capacity), dtype=dtype, device=device)
        return KVCache((on_huge_pages(states) if rows == 1 else states).zero_(), [0] * rows)

    def forward(
        self,
        x: Tensor,
        lengths: list[int] | None = None,
        cross_kv_cache: KVCache | None = None,
        kv_cache: KVCache | None = None,
        each_layer: Tensor | None = None,
        segments: None = None,
    ) -> Tensor:
        rows, tokens, _ = x.shape
        # C checks nothing, so everything that it indexes by is checked here.
        assert x.dtype == torch.float32 and x.is_cpu and segments is None and self.cross == (cross_kv_cache is not None)
        x = x.clone(memory_format=torch.contiguous_format)
        each_layer = None if each_layer is None else each_layer.expand_as(x).contiguous()
        own = array("q", lengths or [tokens] * rows)
        assert len(own) == rows and max(own) <= tokens
        most_keys = tokens
        before, sources, first_rows = array("q"), array("q"), array("q")
        if kv_cache is not None:
            before.extend(kv_cache.lengths[:rows])
            most_keys += max(before)
            assert len(before) == rows and most_keys <= kv_cache.capacity
        if cross_kv_cache is not None:
            first_rows.extend(accumulate(cross_kv_cache.readers or [1] * rows, initial=0))
            sources.extend(cross_kv_cache.lengths[: len(first_rows) - 1])
            most_keys = max(most_keys, *sources)
            assert first_rows[len(sources)] == rows and max(sources) <= cross_kv_cache.capacity

        # `Pass` in kernels.c is 64-bit words throughout, and an array of them is far quicker to fill than ctypes.
        words = array("q", [x.data_ptr(), address(each_layer) or 0, own.buffer_info()[0]])
        words.extend([*_cache(kv_cache, before), *_cache(cross_kv_cache, sources)])
        words.extend([first_rows.buffer_info()[0], len(sources), rows, tokens, most_keys, torch.get_num_threads()])
        if self._library.specdec_stack(ctypes.addressof(self._struct), words.buffer_info()[0]):
            raise MemoryError
        return x

    __call__ = forward  # a module's hooks would show in a small model's step


def _cache(cache: KVCache | None, lengths: array) -> tuple[int, ...]:
    return (
        (0,) * 7 if cache is None else (cache.states.data_ptr(), lengths.buffer_info()[0], *cache.states.stride()[:5])
    )


def _norm(norm: nn.Module | None) -> _Norm:
    return _Norm(*(address(getattr(norm, name, None)) for name in ("weight", "bias")))


def _linear(layer: nn.Module) -> LinearStruct:
    assert isinstance(layer, NativeLinear)
    return layer.struct
