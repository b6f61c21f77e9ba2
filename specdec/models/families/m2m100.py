"""M2M100 and NLLB: fairseq's Transformer with each norm before its sublayer."""

from typing import Any

from torch import Tensor

from specdec.models.architecture import Architecture
from specdec.models.families import bart
from specdec.models.families.weights import Renamer


def convert(config: dict[str, Any], weights: dict[str, Tensor]) -> tuple[Architecture, Renamer]:
    config = {"activation_function": "relu", "scale_embedding": True} | config
    return bart.convert(config, weights, pre_norm=True, positions="sinusoidal", embedding_norm=False)
