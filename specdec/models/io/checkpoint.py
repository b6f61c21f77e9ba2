"""A network as it comes from disk, with what its makers said about decoding it."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from specdec.errors import SpecDecError
from specdec.models.architecture import Architecture
from specdec.models.defaults import DEFAULTS
from specdec.models.drafters.spec import SpecDrafter
from specdec.models.io.pickles import fields, read_pickle
from specdec.models.transformer import Transformer

Network = Transformer | SpecDrafter

_BANS = ("banned", "banned_first", "forced_first", "forced_last")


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
    total_length: int | None = None  # of a prompt and its output, unless max_new_tokens is given
    defaults: dict[str, Any] = field(default_factory=dict)
    beam_overrides: dict[str, Any] = field(default_factory=dict)  # the fields above that differ under beam search
    languages: dict[str, int] = field(default_factory=dict)  # the token of each code that can be asked for
    language_field: str | None = None  # the field above that takes that token, if the source does not
    # The limits in `defaults` that leave a target prefix out of their count, as `max_length` does not. Never stored.
    limits_after_prefix: tuple[str, ...] = ()

    def fault(self, vocab_size: int) -> str | None:
        """What is wrong with values that came from a file, if anything."""

        def tokens(value: object, end: float = vocab_size) -> bool:
            return isinstance(value, list) and all(isinstance(token, int) and 0 <= token < end for token in value)

        sound = {
            "start": tokens([self.start]),
            "eos": tokens(self.eos),
            "forced_first": self.forced_first is None or tokens([self.forced_first]),
            "forced_last": tokens(self.forced_last),
            "banned": isinstance(self.banned, list) and all(words and tokens(words, math.inf) for words in self.banned),
            "banned_first": tokens(self.banned_first, math.inf),
            "defaults": isinstance(self.defaults, dict) and set(self.defaults) <= set(DEFAULTS),
            "beam_overrides": isinstance(self.beam_overrides, dict) and set(self.beam_overrides) <= set(_BANS),
            "languages": isinstance(self.languages, dict) and tokens(list(self.languages.values())),
            "language_field": self.language_field in (None, "start", "forced_first"),
        }
        for name in sound:
            if not sound[name]:
                return f"{name} is {getattr(self, name)!r:.60}, for a vocabulary of {vocab_size:,} tokens"
        if self.beam_overrides:
            return replace(self, beam_overrides={}, **self.beam_overrides).fault(vocab_size)
        return None


@dataclass(frozen=True)
class Checkpoint:
    network: Network
    generation: GenerationConfig
    folder: Path  # where its tokenizer lies
    pad: int | None = None  # the id that a batch of sources would be padded with

    def __post_init__(self) -> None:
        if fault := self.generation.fault(self.network.architecture.vocab_size):
            raise SpecDecError(
                f"The generation config in {self.folder} cannot be used: {fault}. Restore it, or correct that value."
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
