"""Which calls of `generate`, and which states of a model, the engine can do exactly."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

# Arguments and options of a generation config, with the value that turns each off.
_OFF_AT_0 = (
    *("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp", "custom_generate"),
    *("stopping_criteria", "stop_strings", "max_time", "synced_gpus", "token_healing", "low_memory"),
    *("prefix_allowed_tokens_fn", "force_words_ids", "constraints", "encoder_no_repeat_ngram_size"),
    *("penalty_alpha", "dola_layers", "watermarking_config", "is_assistant"),
    *("inputs_embeds", "encoder_outputs", "position_ids", "cache", "past_key_values"),
    "return_token_timestamps",
)
_OFF = dict.fromkeys(_OFF_AT_0, 0) | {"no_speech_threshold": None}
_OFF |= dict.fromkeys(("guidance_scale", "encoder_repetition_penalty", "num_beam_groups"), 1)
_LIBRARIES = ("torch.", "transformers.")


class UnsupportedError(Exception):
    """The original has to run. The message names the argument, or what about the model, that is the cause."""


def check_arguments(model: Any, given: Mapping[str, Any], inputs: Any) -> None:
    configs = given.get("generation_config"), model.generation_config

    def option(name: str) -> Any:
        values = (getattr(config, name, None) for config in configs)
        return given[name] if name in given else next((value for value in values if value is not None), None)

    for name, off in _OFF.items():
        value = option(name)
        if not (value is None or (isinstance(value, int | float | list) and value in (off, []))):
            raise UnsupportedError(name)
    searches = (option("num_beams") or 1) > 1
    for name in ("do_sample", "streamer") if searches else ():
        if option(name) not in (None, False):
            raise UnsupportedError(f"{name} with num_beams")
    for name in ("output_attentions", "output_hidden_states", *["output_logits"] * searches):
        if option(name) and option("return_dict_in_generate"):
            raise UnsupportedError(name)
    if option("cache_implementation") in ("quantized", "paged"):
        raise UnsupportedError("cache_implementation")
    if not (isinstance(inputs, Tensor) and inputs.dim() > 1 and inputs.numel()):
        raise UnsupportedError(f"no batch of {model.main_input_name}")


def check_state(model: Any, modules: list[tuple[str, nn.Module]], rounds_alike: bool) -> None:
    """Refuse whatever makes the model compute something else than its weights say.

    rounds_alike: whether it has to compute in float32, as the engine does.
    """
    for name, module in modules:
        if module.training:
            raise UnsupportedError("the model is in training mode, with dropout (call model.eval())")
        if not all((getattr(code, "__module__", None) or "").startswith(_LIBRARIES) for code in _code(name, module)):
            raise UnsupportedError(f"{name or 'the model'} has a hook, or a forward of its own")
    mixed = torch.is_autocast_enabled(model.device.type) or "_original_forward" in vars(model)  # the Trainer's
    if rounds_alike and (mixed or model.dtype != torch.float32):
        cause = "autocast" if mixed else f"dtype={model.dtype}"
        raise UnsupportedError(f"{cause} (use float32, or accept other rounding with accelerate's precision)")


def _code(name: str, module: nn.Module) -> Iterator[Any]:
    """All that a call of `module` runs. The Trainer wraps the forward of the model as a whole."""
    yield module.forward if name else type(module).forward
    yield from module._forward_pre_hooks.values()
    yield from module._forward_hooks.values()
