"""mBART and mBART-50: BART with each norm before its sublayer."""

from typing import Any

from torch import Tensor

from specdec.models.architecture import Architecture
from specdec.models.families import bart
from specdec.models.families.weights import Renamer


def convert(config: dict[str, Any], weights: dict[str, Tensor]) -> tuple[Architecture, Renamer]:
    return bart.convert(config, weights, pre_norm=True)
