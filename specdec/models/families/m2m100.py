"""M2M100 and NLLB: fairseq's Transformer with each norm before its sublayer."""

from typing import Any

from torch import Tensor

from specdec.models.architecture import Architecture
from specdec.models.families import bart
from specdec.models.families.weights import Renamer


def convert(config: dict[str, Any], weights: dict[str, Tensor]) -> tuple[Architecture, Renamer]:
    config = {"activation_function": "relu", "scale_embedding": True} | config
    pad: Any = config.get("pad_token_id", 1)
    positions = {"positions": "sinusoidal", "position_offset": pad + 1, "padding_token": pad}
    return bart.convert(config, weights, pre_norm=True, embedding_norm=False, **positions)
