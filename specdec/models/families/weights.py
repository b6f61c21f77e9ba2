"""A checkpoint's weights under its own names, and the few ways in which a family rearranges them."""

import torch
from torch import Tensor

from specdec.errors import unknown

_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


def activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise unknown("activation function", name, _ACTIVATIONS)
    return _ACTIVATIONS[name]


class Renamer:
    """Collects `ours` from `theirs`, and remembers where each came from, so that the way back needs no code."""

    def __init__(self, theirs: dict[str, Tensor]) -> None:
        self.theirs = theirs
        self.ours: dict[str, Tensor] = {}
        self._origins: list[tuple[str, list[str]]] = []

    def tensor(self, name: str, *parts: str) -> None:
        """Take one tensor. Several `parts` are joined end to end."""
        tensors = [self.theirs[part] for part in parts]
        self.ours[name] = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
        self._origins.append((name, list(parts)))

    def module(self, name: str, *parts: str) -> None:
        """Take a module's weight and bias. Several `parts` are fused into one projection."""
        for kind in ("weight", "bias"):
            if kind == "weight" or f"{parts[0]}.bias" in self.theirs:
                self.tensor(f"{name}.{kind}", *(f"{part}.{kind}" for part in parts))

    def embeddings(self, output: str, *aliases: str) -> bool:
        """Take the embedding from whichever alias was saved, and the output layer. Return whether they tie."""
        first, *others = [name for name in aliases if name in self.theirs] or [output]
        self.tensor("embedding", first)
        if not all(torch.equal(self.theirs[first], self.theirs[other]) for other in others):
            raise ValueError("its encoder and decoder have different embeddings, which is not supported")
        tied = output not in self.theirs or torch.equal(self.theirs[first], self.theirs[output])
        if not tied:
            self.tensor("output.weight", output)
        elif output in self.theirs:
            others.append(output)
        self._origins += [("embedding", [other]) for other in others]
        return tied

    def taken(self) -> set[str]:
        return {part for _, parts in self._origins for part in parts}

    def give_back(self, ours: dict[str, Tensor]) -> dict[str, Tensor]:
        """`theirs`, with the values of `ours` in place of those that were taken."""
        theirs = dict(self.theirs)
        for name, parts in self._origins:
            for part, values in zip(parts, ours[name].chunk(len(parts)), strict=True):
                theirs[part] = values.reshape(theirs[part].shape)
        return theirs
