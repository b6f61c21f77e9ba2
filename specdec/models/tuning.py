"""Making a loaded network fast for inference: the choice of kernels, and of the bits that hold its weights."""

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from specdec.errors import SpecDecError, unknown
from specdec.models import packed
from specdec.models.devices import fast_bfloat16
from specdec.models.native.build import UnavailableError, library
from specdec.models.native.linear import Arena, NativeLinear
from specdec.models.native.stack import NativeStack
from specdec.models.transformer import EncoderDecoder
from specdec.models.weight_formats import narrowest_exact

log = logging.getLogger(__name__)

KERNELS = ("native", "packed", "plain")
PRECISIONS = ("exact", "int8", "float16", "bfloat16")

N = TypeVar("N", bound=EncoderDecoder)


def choose_kernels(device: torch.device) -> str:
    """The fastest kernels that run here, or those that SPECDEC_KERNELS insists on."""
    wanted = os.environ.get("SPECDEC_KERNELS") or None
    if wanted is not None and wanted not in KERNELS:
        raise unknown("value of SPECDEC_KERNELS", wanted, KERNELS)
    if device.type != "cpu" or wanted == "plain":
        return "plain"
    if wanted != "packed":
        try:
            library()
            return "native"
        except UnavailableError as reason:
            if wanted:
                raise SpecDecError(
                    f"No native kernels: {reason}. Put that right, or unset SPECDEC_KERNELS."
                ) from reason
            log.info("No native kernels: %s. PyTorch's take over.", reason)
    if packed.available():
        return "packed"
    if wanted:
        raise SpecDecError("This PyTorch has no packed kernels for this processor. Unset SPECDEC_KERNELS.")
    return "plain"


def choose_precision(name: str, kernels: str, device: torch.device, for_drafter: bool = False) -> str:
    if name == "auto" and for_drafter:
        if kernels != "plain":
            return "int8"
        return "bfloat16" if device.type == "cuda" and fast_bfloat16("cuda") else "exact"
    if name not in PRECISIONS:
        raise unknown("precision", name, ("auto", *PRECISIONS) if for_drafter else PRECISIONS)
    if name == "int8" and kernels == "plain":
        raise SpecDecError("int8 needs the tuned kernels of an x86 CPU with AVX2. Use 'exact' or 'bfloat16' here.")
    return name


@torch.no_grad()
def tune(network: N, device: torch.device, precision: str, kernels: str) -> N:
    """Change `network` in place. Afterwards it can decode, but neither train nor be saved."""
    network.eval().requires_grad_(False)
    if kernels == "plain":
        return _cast(network, device, precision)
    pack = partial(NativeLinear, arena=Arena()) if kernels == "native" else packed.pack
    _replace_linears(network, partial(pack, precision=precision))
    network.embedding = nn.Parameter(narrowest_exact(network.embedding.detach()), requires_grad=False)
    for parameter in network.parameters():  # what is left is small; a copy lets go of the checkpoint's file
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    if kernels == "native":
        network.add_module("encoder", NativeStack(network.encoder))
        network.add_module("decoder", NativeStack(network.decoder))
    return network


def _replace_linears(module: nn.Module, pack: Callable[[nn.Linear], nn.Module]) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            module.add_module(name, pack(child))
        else:
            _replace_linears(child, pack)


def _cast(network: N, device: torch.device, precision: str) -> N:
    if precision == "float16" and network.architecture.rms_norm:
        raise SpecDecError("T5's activations overflow in float16 arithmetic. Use 'bfloat16' or 'exact'.")
    network.dtype = torch.float32 if precision == "exact" else getattr(torch, precision)
    return network.to(device, network.dtype)
