"""mT5: T5 with a gated feed-forward, whose output is never scaled."""

from typing import Any

from torch import Tensor

from specdec.models.architecture import Architecture
from specdec.models.families import t5
from specdec.models.families.weights import Renamer


def convert(config: dict[str, Any], weights: dict[str, Tensor]) -> tuple[Architecture, Renamer]:
    return t5.convert({"feed_forward_proj": "gated-gelu"} | config | {"scale_decoder_outputs": False}, weights)
