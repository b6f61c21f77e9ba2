"""Packing a linear layer for the native kernel."""

import ctypes
import mmap
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from specdec.models.backends.native.build import library
from specdec.models.backends.weight_formats import narrowest_exact, quantise

_FORMATS = (torch.float32, torch.float16, torch.bfloat16, torch.int8)  # in the order of linear.h
_CHUNK = 64 << 20


class LinearStruct(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weights", "scales", "bias")),
        *((name, ctypes.c_int64) for name in ("inputs", "outputs", "format")),
    )


class Arena:
    """Memory for a network's packed weights, on huge pages where the system gives them.

    A pass reads every weight once. On small pages, much of its time would go to translating addresses.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")

    def place(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        size = values.numel() * dtype.itemsize
        if size > len(self._free):
            pages = mmap.mmap(-1, max(size, _CHUNK), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(pages, dtype=torch.uint8)
        space, self._free = self._free[:size], self._free[-(-size // 64) * 64 :]
        return space.view(dtype).view(values.shape).copy_(values)


class NativeLinear(nn.Module):
    """Float32 in and out, whatever the weights are held in."""

    def __init__(self, layer: nn.Linear, precision: str, arena: Arena) -> None:
        super().__init__()
        self._library = library()
        panel = self._library.specdec_panel()
        self.outputs, self.inputs = layer.weight.shape
        spare = -self.outputs % panel
        weight = pad(layer.weight.detach(), (0, 0, 0, spare)) if spare else layer.weight.detach()
        self.bias = None if layer.bias is None else pad(layer.bias.detach(), (0, spare))
        self.scales = None

        if precision == "int8":
            weight, self.scales = quantise(pad(weight, (0, self.inputs % 2)))
        else:
            weight = narrowest_exact(weight) if precision == "exact" else weight.to(getattr(torch, precision))
        if weight.dtype == torch.int8:  # (panels, pairs of inputs, outputs, 2)
            ordered = weight.view(torch.int16).view(len(weight) // panel, panel, -1).mT
        elif weight.dtype == torch.bfloat16:  # (panels, inputs, outputs of one half, halves)
            ordered = weight.reshape(-1, 2, panel // 2, self.inputs).permute(0, 3, 2, 1)
        else:  # (panels, inputs, outputs)
            ordered = weight.reshape(-1, panel, self.inputs).mT
        self.format = weight.dtype
        self.packed = arena.place(ordered, ordered.dtype)
        pointers = map(address, (self.packed, self.scales, self.bias))
        self.struct = LinearStruct(*pointers, self.inputs, self.outputs, _FORMATS.index(self.format))

    def forward(self, x: Tensor) -> Tensor:
        assert x.dtype == torch.float32 and x.is_cpu and x.shape[-1] == self.inputs
        x = x.contiguous()
        out = x.new_empty((*x.shape[:-1], self.outputs))
        rows, threads = x.numel() // self.inputs, torch.get_num_threads()
        if self._library.specdec_linear(ctypes.addressof(self.struct), x.data_ptr(), rows, out.data_ptr(), threads):
            raise MemoryError
        return out

    __call__ = forward


def on_huge_pages(untouched: Tensor) -> Tensor:
    """Ask for huge pages under a tensor that has not been written yet. The system is free to refuse."""
    start = untouched.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(untouched.nbytes), mmap.MADV_HUGEPAGE)
    return untouched


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
