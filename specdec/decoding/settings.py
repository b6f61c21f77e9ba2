"""The settings of `generate`, their defaults, and the combinations that are refused."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal

from specdec.errors import SpecDecError, unknown

if TYPE_CHECKING:  # the command line reads these names before it imports PyTorch
    from specdec.models.io.checkpoint import GenerationConfig


@dataclass(frozen=True)
class Settings:
    block_size: int | Literal["auto"] = "auto"
    beta: int = 1
    tau: float = 1.0
    batch_size: int | None = None
    prefix: str = ""
    truncate: bool = False
    source_language: str | None = None
    target_language: str | None = None

    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0

    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    lenience: float = 1.0

    @classmethod
    def resolve(cls, given: Mapping[str, Any], checkpoint: Mapping[str, Any] | None = None) -> "Settings":
        """The user's settings over the checkpoint's over ours. `None` asks for the default."""
        for name in given:
            if name not in NAMES:
                raise unknown("setting", name, NAMES)
        given = {name: value for name, value in given.items() if value is not None}
        values = {**(checkpoint or {}), **given}
        for name, value in values.items():
            accepts, expected = _CHECKS[name]
            if not accepts(value):
                raise SpecDecError(f"{name} must be {expected}, not {value!r}.")
        settings = cls(**values)
        settings._check_combination(set(given))
        return settings

    def shape(self, generation: "GenerationConfig") -> "GenerationConfig":
        """A checkpoint's special tokens and bans, as they are under these settings."""
        changes = dict(generation.beam_overrides) if self.num_beams > 1 else {}
        if self.target_language is not None:
            if not generation.languages:
                raise SpecDecError("This model has no language codes. Leave target_language out.")
            if self.target_language not in generation.languages:
                raise unknown("target_language", self.target_language, generation.languages)
            if generation.language_field is not None:
                changes[generation.language_field] = generation.languages[self.target_language]
        return replace(generation, **changes) if changes else generation

    def _check_combination(self, given: set[str]) -> None:
        if self.beta > 1 and (self.do_sample or self.num_beams > 1):
            raise SpecDecError("beta > 1 relaxes greedy decoding. Drop it, or drop do_sample and num_beams.")
        if self.do_sample and self.num_beams > 1:
            raise SpecDecError("Sampling within beam search is not supported. Drop do_sample or num_beams.")
        idle = sorted(given & {"temperature", "top_k", "top_p", "lenience"})
        if idle and not self.do_sample:
            raise SpecDecError(f"{' and '.join(idle)} can only shape sampling. Set do_sample=True, or leave out.")
        if {"min_new_tokens", "max_new_tokens"} <= given and self.min_new_tokens > (self.max_new_tokens or 0):
            raise SpecDecError("min_new_tokens is greater than max_new_tokens. Lower the one or raise the other.")


NAMES = [field.name for field in fields(Settings)]

_Check = tuple[Callable[[Any], bool], str]


def _real(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _whole(least: int) -> _Check:
    return lambda v: _real(v) and isinstance(v, Integral) and int(v) >= least, f"a whole number of at least {least}"


_FLAG: _Check = (lambda v: isinstance(v, bool), "true or false")
_LANGUAGE: _Check = (lambda v: isinstance(v, str), "a language code")
_POSITIVE: _Check = (lambda v: _real(v) and 0 < v < math.inf, "a number above 0")
_SHARE: _Check = (lambda v: _real(v) and 0 < v <= 1, "a number above 0 and at most 1")
_CHECKS: dict[str, _Check] = {
    "block_size": (lambda v: v == "auto" or _whole(0)[0](v), '"auto" or a whole number of at least 0'),
    "beta": _whole(1),
    "tau": (lambda v: _real(v) and v >= 0, "a number of at least 0"),
    "batch_size": _whole(1),
    "prefix": (lambda v: isinstance(v, str), "text"),
    "truncate": _FLAG,
    "source_language": _LANGUAGE,
    "target_language": _LANGUAGE,
    "max_new_tokens": _whole(1),
    "min_new_tokens": _whole(0),
    "no_repeat_ngram_size": _whole(0),
    "repetition_penalty": _POSITIVE,
    "num_beams": _whole(1),
    "length_penalty": (lambda v: _real(v) and math.isfinite(v), "a number"),
    "early_stopping": (lambda v: isinstance(v, bool) or v == "never", 'true, false or "never"'),
    "do_sample": _FLAG,
    "temperature": _POSITIVE,
    "top_k": _whole(0),
    "top_p": _SHARE,
    "seed": _whole(0),
    "lenience": _SHARE,
}
