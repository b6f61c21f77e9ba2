"""Whisper: mBART's layers behind two convolutions."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from specdec.models.architecture import Architecture
from specdec.models.families import bart
from specdec.models.families.weights import OUTPUT, SOURCE, TARGET, Renamer
from specdec.models.speech import SpeechArchitecture


def convert(config: dict[str, Any], weights: dict[str, Tensor]) -> tuple[Architecture, Renamer]:
    weights = weights | {SOURCE: weights[TARGET]}  # there is no embedding for sources
    if "proj_out.weight" in weights:
        weights[OUTPUT] = weights.pop("proj_out.weight")
    for name in [name for name in weights if name.endswith("k_proj.weight")]:  # keys have no bias
        weights[name.removesuffix("weight") + "bias"] = torch.zeros_like(weights[name][:, 0])
    text, take = bart.convert(
        config | {"max_position_embeddings": config["max_target_positions"], "scale_embedding": False},
        weights,
        pre_norm=True,
        embedding_norm=False,
        position_offset=0,
    )
    for ours, theirs in (("encoder_input.first", "encoder.conv1"), ("encoder_input.second", "encoder.conv2")):
        take.module(ours, theirs)
        take.ours[f"{ours}.weight"] = take.ours[f"{ours}.weight"].mT.flatten(1)  # three whole frames, side by side
    sizes = {"mel_bands": config["num_mel_bins"], "audio_positions": config["max_source_positions"]}
    return SpeechArchitecture(**asdict(text), **sizes), take
