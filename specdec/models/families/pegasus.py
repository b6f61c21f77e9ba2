"""Pegasus: Marian with each norm before its sublayer."""

from typing import Any

from torch import Tensor

from specdec.models.architecture import Architecture
from specdec.models.families import marian
from specdec.models.families.weights import Renamer


def convert(config: dict[str, Any], weights: dict[str, Tensor]) -> tuple[Architecture, Renamer]:
    return marian.convert(config, weights, pre_norm=True)
