"""Reading and writing a checkpoint in the Hugging Face layout."""

import json
import shutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from specdec.errors import SpecDecError
from specdec.models.architecture import Architecture
from specdec.models.defaults import DEFAULTS
from specdec.models.families import bart, gpt2, m2m100, marian, mbart, mt5, pegasus, t5
from specdec.models.families.weights import Renamer
from specdec.models.io.checkpoint import Checkpoint, GenerationConfig, Network, assemble, read_weights
from specdec.storage.files import replacing
from specdec.storage.records import read_json

FAMILIES: dict[str, Callable[[dict[str, Any], dict[str, Tensor]], tuple[Architecture, Renamer]]] = {
    "t5": t5.convert,
    "mt5": mt5.convert,
    "bart": bart.convert,
    "mbart": mbart.convert,
    "m2m_100": m2m100.convert,
    "marian": marian.convert,
    "pegasus": pegasus.convert,
    "gpt2": gpt2.convert,
}
WEIGHT_FILES = (  # in order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)

# Options that would change the output and that we do not implement, with the value that turns each off.
_UNSUPPORTED = {
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "exponential_decay_length_penalty": None,
    "forced_decoder_ids": None,
    "sequence_bias": None,
    "stop_strings": None,
}
_UNSUPPORTED_WITH_PROMPTS = {"min_length": 0, "forced_bos_token_id": None}


def check_family(model_type: object, name: str | Path) -> None:
    if str(model_type) not in FAMILIES:
        raise SpecDecError(
            f"{name} is a model of type {model_type!r}, which specdec does not support. "
            f"Use one of: {', '.join(FAMILIES)}, or a model that specdec trained."
        )


def weight_file(folder: Path) -> Path:
    return folder / next((name for name in WEIGHT_FILES if (folder / name).exists()), WEIGHT_FILES[0])


def shards(folder: Path) -> list[str]:
    """The names of the files that hold the weights: those that an index lists, or the only one."""
    file = weight_file(folder)
    if file.suffix != ".json":
        return [file.name]
    places = read_json(file).get("weight_map")
    if not (places and isinstance(places, dict)):
        raise SpecDecError(f"{file} lists no weights. Copy or download the model again.")
    return sorted({Path(str(shard)).name for shard in places.values()})


def read_huggingface(folder: Path) -> Checkpoint:
    config = read_json(folder / "config.json")
    check_family(config.get("model_type"), folder)
    architecture, take = _convert(folder, config, _read_shards(folder))
    try:
        generation = _generation(folder, config, architecture.prompted)
    except (TypeError, LookupError) as error:
        raise SpecDecError(f"The generation config in {folder} is damaged ({error}). Restore it.") from error
    return Checkpoint(assemble(architecture, take.ours, folder), generation, folder, config.get("pad_token_id"))


def write_huggingface(folder: Path, network: Network, base: Path, tokenizer_files: Iterable[Path]) -> None:
    """Write `network`, which was fine-tuned from the checkpoint in `base`, so that `transformers` opens it."""
    config = read_json(base / "config.json")
    check_family(config.get("model_type"), base)
    original = _read_shards(base)
    architecture, take = _convert(base, config, original)
    ours = network.architecture
    if ours != replace(architecture, dropout=ours.dropout, embedding_dropout=ours.embedding_dropout):
        raise SpecDecError(f"This model does not have the shape of {base}. Name the checkpoint that it started from.")
    tuned = take.give_back(network.state_dict())
    # Each is copied, since safetensors refuses tensors that share memory.
    weights = {name: tuned[_bare(name)].to("cpu", torch.float32, copy=True).contiguous() for name in original}
    config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    with replacing(folder) as temporary:
        temporary.mkdir()
        (temporary / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        (temporary / WEIGHT_FILES[0]).write_bytes(save(weights, {"format": "pt"}))
        for file in (*tokenizer_files, *base.glob("generation_config.json")):
            shutil.copyfile(file, temporary / file.name)


def _read_shards(folder: Path) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for shard in shards(folder):
        weights |= read_weights(folder / shard)
    return weights


def _convert(folder: Path, config: dict[str, Any], weights: dict[str, Tensor]) -> tuple[Architecture, Renamer]:
    try:
        return FAMILIES[config["model_type"]](config, {_bare(name): weight for name, weight in weights.items()})
    except KeyError as error:
        raise SpecDecError(
            f"The checkpoint in {folder} lacks {error}. Use a whole model, with its own config."
        ) from error
    except (TypeError, ValueError, AttributeError, RuntimeError, SpecDecError) as error:
        raise SpecDecError(
            f"Cannot use the checkpoint in {folder} ({error}). Restore it, or choose another."
        ) from error


def _bare(name: str) -> str:
    """A model that was saved with its output layer has its other weights under `model`."""
    return name.removeprefix("model.")


def _generation(folder: Path, config: dict[str, Any], prompted: bool) -> GenerationConfig:
    file = folder / "generation_config.json"
    # Older checkpoints keep these options in config.json.
    options = {key: value for key, value in (read_json(file) if file.exists() else config).items() if value is not None}
    for key, off in (_UNSUPPORTED | _UNSUPPORTED_WITH_PROMPTS if prompted else _UNSUPPORTED).items():
        if options.get(key, off) not in (off, []):
            raise SpecDecError(
                f"The generation config in {folder} sets {key}, which specdec does not implement. "
                "Remove it from a copy of the checkpoint to decode without it."
            )
    defaults = {key: options[key] for key in DEFAULTS if key in options}
    for bound in ("max", "min"):
        if options.get(f"{bound}_length") and not prompted:  # these count the start token
            defaults.setdefault(f"{bound}_new_tokens", options[f"{bound}_length"] - 1)

    tokens = {key: value for key, value in config.items() if value is not None} | options
    starts = [tokens[key] for key in ("decoder_start_token_id", "bos_token_id", "pad_token_id") if key in tokens]
    if not starts:
        raise SpecDecError(f"The config in {folder} has no decoder_start_token_id. Add it.")
    eos = _as_list(tokens.get("eos_token_id", []))
    banned = [words for words in options.get("bad_words_ids", []) if len(words) > 1 or words[0] not in eos]
    return GenerationConfig(
        start=starts[0],
        eos=eos,
        forced_first=options.get("forced_bos_token_id"),
        forced_last=_as_list(options.get("forced_eos_token_id", [])),
        banned=banned + [[token] for token in options.get("suppress_tokens", [])],
        banned_first=options.get("begin_suppress_tokens", []),
        renormalise=options.get("renormalize_logits", False),
        total_length=options.get("max_length") if prompted else None,
        defaults=defaults,
        limits_after_prefix=tuple(key for key in ("max_new_tokens", "min_new_tokens") if key in options),
    )


def _as_list(tokens: int | list[int]) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens)
