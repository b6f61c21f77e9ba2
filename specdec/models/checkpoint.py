"""A network as it comes from disk, with what its makers said about decoding it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from specdec.errors import SpecDecError
from specdec.models.architecture import Architecture
from specdec.models.pickles import fields, read_pickle
from specdec.models.spec_drafter import SpecDrafter
from specdec.models.transformer import Transformer

Network = Transformer | SpecDrafter


@dataclass(frozen=True)
class GenerationConfig:
    """A checkpoint's special tokens, and its defaults for the settings of `generate`."""

    start: int
    eos: list[int]
    forced_first: int | None = None
    forced_last: list[int] = field(default_factory=list)
    banned: list[list[int]] = field(default_factory=list)  # sequences that are never completed
    banned_first: list[int] = field(default_factory=list)
    renormalise: bool = False  # beam search takes the softmax again after bans and penalties
    defaults: dict[str, Any] = field(default_factory=dict)
    beam_overrides: dict[str, Any] = field(default_factory=dict)  # the fields above that differ under beam search
    languages: dict[str, int] = field(default_factory=dict)  # the token of each code that can be asked for
    language_field: str | None = None  # the field above that takes that token, if the source does not


@dataclass(frozen=True)
class Checkpoint:
    network: Network
    generation: GenerationConfig
    folder: Path  # where its tokenizer lies

    def __post_init__(self) -> None:
        generation, size = self.generation, self.network.architecture.vocab_size
        first = [] if generation.forced_first is None else [generation.forced_first]
        for token in (generation.start, *generation.eos, *first, *generation.forced_last):
            if not (isinstance(token, int) and 0 <= token < size):
                raise SpecDecError(
                    f"The config in {self.folder} names the token id {token!r}, and the model's are 0 to {size - 1}. "
                    "Restore the config and the weights from one checkpoint."
                )


def build(architecture: Architecture) -> Network:
    """A network whose weights are still to be drawn or loaded."""
    return Transformer(architecture) if architecture.block_size is None else SpecDrafter(architecture)


def assemble(architecture: Architecture, weights: dict[str, Tensor], origin: Path) -> Network:
    """A network made of `weights`, which it takes over without a copy."""
    with torch.device("meta"):
        network = build(architecture)
    weights = {name: weight.float() for name, weight in weights.items()}
    if architecture.tied_output and "embedding" in weights:
        weights["output.weight"] = weights["embedding"]
    try:
        network.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        detail = str(error).split("\n")[1].strip()[:300]
        raise SpecDecError(
            f"The weights in {origin} do not fit its configuration ({detail}). Restore the two from one checkpoint."
        ) from error
    network.tie_output()
    return network.eval()


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a safetensors or PyTorch file. Neither can run code."""
    if not path.is_file():
        raise SpecDecError(f"The model file {path} is missing. Copy or download the model again.")
    if path.suffix != ".safetensors":
        return {name: value for name, value in fields(read_pickle(path)).items() if isinstance(value, Tensor)}
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise SpecDecError(
            f"The model file {path} is cut off or damaged ({error}). Copy or download it again."
        ) from error
