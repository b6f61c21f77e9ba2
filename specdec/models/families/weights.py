"""A checkpoint's weights under its own names, and the few ways in which a family rearranges them."""

import torch
from torch import Tensor

from specdec.errors import unknown

_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


def activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise unknown("activation function", name, _ACTIVATIONS)
    return _ACTIVATIONS[name]


class Renamer:
    def __init__(self, theirs: dict[str, Tensor]) -> None:
        self.theirs = theirs
        self.ours: dict[str, Tensor] = {}

    def module(self, name: str, *parts: str) -> None:
        """Take a module's weight and bias. Several `parts` are fused into one projection."""
        for kind in ("weight", "bias"):
            if kind == "weight" or f"{parts[0]}.bias" in self.theirs:
                tensors = [self.theirs[f"{part}.{kind}"] for part in parts]
                self.ours[f"{name}.{kind}"] = torch.cat(tensors) if len(tensors) > 1 else tensors[0]

    def embeddings(self, output: str, *aliases: str) -> bool:
        """Take the embedding from whichever alias was saved, and the output layer. Return whether they tie."""
        saved = [self.theirs[name] for name in aliases if name in self.theirs]
        embedding = self.ours["embedding"] = saved[0] if saved else self.theirs[output]
        if not all(torch.equal(embedding, other) for other in saved[1:]):
            raise ValueError("its encoder and decoder have different embeddings, which is not supported")
        tied = output not in self.theirs or torch.equal(embedding, self.theirs[output])
        if not tied:
            self.ours["output.weight"] = self.theirs[output]
        return tied
