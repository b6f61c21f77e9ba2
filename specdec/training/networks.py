"""The network that a module starts with: a new one, or a checkpoint's to fine-tune."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from specdec.data.tokenizers import Tokenizer, read_tokenizer
from specdec.errors import SpecDecError
from specdec.models.architecture import Architecture
from specdec.models.io.checkpoint import Checkpoint, Network, assemble, build
from specdec.models.speech import SpeechTransformer

_ADJUSTABLE = ("dropout", "embedding_dropout")  # in a trained network


def read_trainable(name: str | Path, tokenizer: Tokenizer | None) -> tuple[Checkpoint, Tokenizer]:
    """A verifier that training can use, with `tokenizer` or else its own."""
    from specdec.api.pretrained import read_verifier  # here, since a new network needs none of the readers' libraries

    network, (checkpoint, own) = read_verifier(name)
    require_text(network, name)
    if network.architecture.prompted:
        raise SpecDecError(f"{name} has no encoder, which task=train needs. Use experiment=adapt.")
    return checkpoint, tokenizer or own or tokenizer_of(name)


def require_text(verifier: Network, name: str | Path) -> None:
    if isinstance(verifier, SpeechTransformer):
        raise SpecDecError(f"{name} reads audio, and specdec trains on text. Draft for it with a smaller Whisper.")


def tokenizer_of(model: str | Path) -> Tokenizer:
    from specdec.api.pretrained import read_model
    from specdec.models.io.locating import locate

    path = locate(model)
    tokenizer = read_model(path).tokenizer if path.is_file() else read_tokenizer(path)  # a folder's weights stay unread
    if tokenizer is None:
        raise SpecDecError(f"{model} has no tokenizer, and training needs one. Put its files there.")
    return tokenizer


def new_network(model: Mapping[str, Any], vocab_size: int, seed: int | None) -> Network:
    """Random weights, for the fields of `Architecture` in `model`."""
    if model.get("vocab_size") not in (None, vocab_size):
        raise SpecDecError(f"model.vocab_size follows from the vocabulary, which has {vocab_size:,}. Leave it out.")
    architecture = Architecture.from_options({**model, "vocab_size": vocab_size})
    if seed is not None:
        torch.manual_seed(seed)
    network = build(architecture)
    network.initialise()
    return network


def to_fine_tune(checkpoint: Checkpoint, model: Mapping[str, Any], name: str | Path) -> Network:
    """A copy of the checkpoint's network. `model` may change its dropout, and restate anything else."""
    has = checkpoint.network.architecture
    changes = {key: value for key, value in model.items() if value is not None and value != getattr(has, key, None)}
    for key in sorted(changes.keys() - _ADJUSTABLE):
        raise SpecDecError(
            f"Fine-tuning {name} cannot change model.{key} from {getattr(has, key, None)!r} to {changes[key]!r}. Leave "
            "that out (model=transformer sets nothing), or set verifier.path=null to train from scratch, or "
            "model.block_size for a drafter."
        )
    weights = {key: weight.detach().clone() for key, weight in checkpoint.network.named_parameters()}
    return assemble(replace(has, **changes), weights, checkpoint.folder)
