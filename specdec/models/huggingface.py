"""Reading a checkpoint in the Hugging Face layout."""

from pathlib import Path
from typing import Any

from torch import Tensor

from specdec.errors import SpecDecError
from specdec.models.checkpoint import Checkpoint, GenerationConfig, assemble, read_weights
from specdec.models.families import bart, t5
from specdec.storage import read_json

FAMILIES = {"t5": t5.convert, "bart": bart.convert}
WEIGHT_FILES = (  # in order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)

_DEFAULTS = (
    "max_new_tokens",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "repetition_penalty",
    "length_penalty",
    "early_stopping",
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


def check_family(config: dict[str, Any], name: str | Path) -> None:
    if str(config.get("model_type")) not in FAMILIES:
        raise SpecDecError(
            f"{name} is a model of type {config.get('model_type')!r}, which specdec does not support. "
            f"Use one of: {', '.join(FAMILIES)}, or a model that specdec trained."
        )


def weight_file(folder: Path) -> Path:
    return folder / next((name for name in WEIGHT_FILES if (folder / name).exists()), WEIGHT_FILES[0])


def shards(file: Path) -> list[str]:
    """The names of the files that hold the weights: those that an index lists, or this one."""
    if file.suffix != ".json":
        return [file.name]
    return sorted({Path(str(shard)).name for shard in read_json(file).get("weight_map", {}).values()})


def read_huggingface(folder: Path) -> Checkpoint:
    config = read_json(folder / "config.json")
    check_family(config, folder)
    weights: dict[str, Tensor] = {}
    for shard in shards(weight_file(folder)):
        weights |= read_weights(folder / shard)
    try:
        generation = _generation(folder, config)
        architecture, weights = FAMILIES[config["model_type"]](config, weights)
    except KeyError as error:
        raise SpecDecError(
            f"The checkpoint in {folder} lacks {error}. Use a whole encoder-decoder model, with its own config."
        ) from error
    except (TypeError, ValueError, RuntimeError) as error:
        raise SpecDecError(f"Cannot use the checkpoint in {folder}: {error}.") from error
    return Checkpoint(assemble(architecture, weights, folder), generation, folder)


def _generation(folder: Path, config: dict[str, Any]) -> GenerationConfig:
    file = folder / "generation_config.json"
    # Older checkpoints keep these options in config.json.
    options = {key: value for key, value in (read_json(file) if file.exists() else config).items() if value is not None}
    for key, off in _UNSUPPORTED.items():
        if options.get(key, off) not in (off, []):
            raise SpecDecError(
                f"The generation config in {folder} sets {key}, which specdec does not implement. "
                "Remove it from a copy of the checkpoint to decode without it."
            )
    defaults = {key: options[key] for key in _DEFAULTS if key in options}
    for bound in ("max", "min"):
        if options.get(f"{bound}_length"):  # these count the start token
            defaults.setdefault(f"{bound}_new_tokens", options[f"{bound}_length"] - 1)

    tokens = {key: value for key, value in config.items() if value is not None} | options
    starts = [tokens[key] for key in ("decoder_start_token_id", "bos_token_id", "pad_token_id") if key in tokens]
    if not starts:
        raise KeyError("decoder_start_token_id")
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
        defaults=defaults,
    )


def _as_list(tokens: int | list[int]) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens)
