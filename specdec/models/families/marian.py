"""Marian (opus-mt): BART with sinusoids of its own, and no norm on the embeddings."""

from typing import Any

from torch import Tensor

from specdec.models.architecture import Architecture
from specdec.models.families import bart
from specdec.models.families.weights import Renamer


def convert(config: dict[str, Any], weights: dict[str, Tensor], **changes: Any) -> tuple[Architecture, Renamer]:
    if not config.get("share_encoder_decoder_embeddings", True):
        changes["vocab_size"] = config.get("decoder_vocab_size") or config["vocab_size"]
    # Some checkpoints store the sinusoids, perhaps rounded to 16 bits. `transformers` then uses those.
    positions = "learned" if "encoder.embed_positions.weight" in weights else "sinusoidal_marian"
    return bart.convert(config, weights, positions=positions, position_offset=0, embedding_norm=False, **changes)
