"""specdec's own model folder: `config.json`, `model.safetensors` and the tokenizer's files."""

import shutil
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.torch import save

from specdec.errors import SpecDecError
from specdec.models.architecture import Architecture
from specdec.models.checkpoint import Checkpoint, GenerationConfig, Network, assemble, read_weights
from specdec.storage import read_json, replacing, write_json

FORMAT_VERSION = 1
MODEL_TYPE = "specdec"


def write_folder(
    folder: Path,
    network: Network,
    generation: GenerationConfig,
    tokenizer_files: Iterable[Path],
    provenance: dict[str, Any],
) -> None:
    config = {
        "model_type": MODEL_TYPE,
        "architecture": asdict(network.architecture),
        "generation": asdict(generation),
        "provenance": provenance,
    }
    weights = {name: weight.detach().cpu().contiguous() for name, weight in network.named_parameters()}
    with replacing(folder) as temporary:
        write_json(temporary / "config.json", config, FORMAT_VERSION)
        (temporary / "model.safetensors").write_bytes(save(weights))
        for file in tokenizer_files:
            shutil.copyfile(file, temporary / file.name)


def read_folder(folder: Path) -> Checkpoint:
    config = read_json(folder / "config.json", FORMAT_VERSION)
    try:
        architecture = Architecture(**config["architecture"])
        generation = GenerationConfig(**config["generation"])
    except (KeyError, TypeError) as error:
        raise SpecDecError(f"{folder / 'config.json'} is damaged ({error}). Restore the file.") from error
    network = assemble(architecture, read_weights(folder / "model.safetensors"), folder)
    return Checkpoint(network, generation, folder)
