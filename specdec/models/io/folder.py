"""specdec's own model folder: `config.json`, `model.safetensors` and the tokenizer's files."""

import shutil
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from specdec.errors import SpecDecError
from specdec.models.architecture import Architecture
from specdec.models.families.weights import check_weight
from specdec.models.io.checkpoint import Checkpoint, GenerationConfig, Network, assemble, converting, read_weights
from specdec.models.speech import NOT_TEXT, SpeechTransformer
from specdec.storage.files import replacing
from specdec.storage.records import read_json, read_record, write_record

FORMAT_VERSION = 1
MODEL_TYPE = "specdec"
# These are stored only if they are set, so that any release opens the other models.
_UNSET = {"source_vocab_size": None, "padding_token": None, "cached_prefix": False, "frozen_encoder": False}


def folder_config(network: Network, generation: GenerationConfig, provenance: dict[str, Any]) -> dict[str, Any]:
    if isinstance(network, SpeechTransformer):
        raise SpecDecError(NOT_TEXT)
    shape = {key: value for key, value in asdict(network.architecture).items() if (key, value) not in _UNSET.items()}
    decoding = {key: value for key, value in asdict(generation).items() if key != "limits_after_prefix"}
    return {"model_type": MODEL_TYPE, "architecture": shape, "generation": decoding, "provenance": provenance}


def write_folder(
    folder: Path, network: Network, generation: GenerationConfig, files: Iterable[Path], provenance: dict[str, Any]
) -> None:
    """`files` are the tokenizer's."""
    config = folder_config(network, generation, provenance)
    write_model(folder, config, FORMAT_VERSION, dict(network.named_parameters()), files)


def write_model(
    folder: Path, config: dict[str, Any], version: int, weights: dict[str, Tensor], other_files: Iterable[Path] = ()
) -> None:
    from safetensors.torch import save

    content = save({name: weight.detach().cpu().contiguous() for name, weight in weights.items()})
    with replacing(folder) as temporary:
        temporary.mkdir()
        (temporary / "model.safetensors").write_bytes(content)
        for file in other_files:
            shutil.copyfile(file, temporary / file.name)
        write_record(temporary / "config.json", config, version, sorted(temporary.iterdir()))


def model_type(path: Path) -> object:
    """What the config.json in `path` says that it holds, if there is one."""
    return read_json(path / "config.json").get("model_type") if (path / "config.json").is_file() else None


def read_folder(folder: Path, lazy: bool = False) -> Checkpoint:
    config = read_record(folder / "config.json", FORMAT_VERSION, "Copy the model again.")
    weights = read_weights(folder / "model.safetensors", lazy)
    with converting(folder):
        architecture, generation = Architecture(**config["architecture"]), GenerationConfig(**config["generation"])
        for name, weight in weights.items():
            check_weight(name, weight)
    return Checkpoint(assemble(architecture, weights, folder), generation, folder)
