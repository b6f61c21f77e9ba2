"""What takes the place of a model's `generate`.

`transformers` still reads the arguments, merges the generation configs and builds the logits processors. Only its
decoding loop is replaced, through `custom_generate`.
"""

import copy
import inspect
import logging
from functools import cache
from typing import Any

import torch
from transformers import GenerationMixin
from transformers.modeling_outputs import BaseModelOutput

from specdec.api.accelerate.batch import Batch
from specdec.api.accelerate.mirror import Mirror
from specdec.api.accelerate.outputs import beam_search, greedy_or_sampling
from specdec.api.accelerate.support import UnsupportedError, check_arguments

log = logging.getLogger(__name__)

_SIGNATURE = inspect.signature(GenerationMixin.generate)


class AcceleratedGenerate:
    """Takes the arguments of the model's own `generate`, and returns what that would."""

    def __init__(self, mirror: Mirror) -> None:
        self.mirror, self._said = mirror, set[str]()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A class may have a `generate` of its own around the common one, as Whisper has for long recordings. That
        # runs on a stand-in with the same modules, whose `super().generate` leads to `decode`.
        stand_in = copy.copy(self.mirror.model)
        stand_in.__class__ = _redirected(stand_in.__class__)
        stand_in._decode = self.decode
        return type(stand_in).generate(stand_in, *args, **kwargs)

    def decode(self, *args: Any, **kwargs: Any) -> Any:
        model = self.mirror.model
        given = dict(_SIGNATURE.bind(model, *args, **kwargs).arguments)
        given |= given.pop("kwargs", {})
        del given["self"]
        try:
            return self._on_engine(given)
        except UnsupportedError as error:
            if (cause := str(error)) not in self._said:
                self._said.add(cause)
                log.warning("specdec cannot do this exactly, so the original generate runs: %s.", cause)
        return GenerationMixin.generate(model, *args, **kwargs)

    def _on_engine(self, given: dict[str, Any]) -> Any:
        model, streamer = self.mirror.model, given.get("streamer")
        inputs: Any = given.get(model.main_input_name) if given.get("inputs") is None else given["inputs"]
        check_arguments(model, given, inputs)
        engine = self.mirror.engine()

        def loop(
            model: Any,
            input_ids: Any,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **rest: Any,
        ) -> Any:
            block_size = self.mirror.options.block_size if engine.drafter else 0
            batch = Batch(engine, inputs, input_ids, generation_config, logits_processor, rest, block_size)
            return beam_search(batch) if generation_config.num_beams > 1 else greedy_or_sampling(batch, streamer)

        ours: dict[str, Any] = {"custom_generate": loop, "streamer": None}
        if model.config.is_encoder_decoder:  # with these it does not run its own encoder
            ours["encoder_outputs"] = BaseModelOutput(last_hidden_state=torch.empty(len(inputs), 0, 0))
        return GenerationMixin.generate(model, **given | ours)


class _Redirect(GenerationMixin):
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self._decode(*args, **kwargs)


@cache
def _redirected(kind: type) -> type:
    """`kind`, with `_Redirect` just before `GenerationMixin` among its bases."""
    return type(kind.__name__, (kind, _Redirect), {"__module__": kind.__module__})
