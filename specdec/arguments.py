"""What was typed, put in the form that Hydra's grammar wants."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from itertools import pairwise
from os.path import lexists
from pathlib import Path
from typing import get_type_hints

from hydra.core.override_parser.types import Quote, QuotedString

from specdec.config import Config
from specdec.errors import SpecDecError

_CONFIG_DIR = ("--config-dir", "-cd")
_FLAGS_WITH_A_VALUE = (*_CONFIG_DIR, "--config-path", "-cp", "--config-name", "-cn", "--cfg", "-c", "--package", "-p")
_LEFT_TO_HYDRA = ("-sc", "--shell-completion", "--info", "-i")  # their arguments are not overrides


def _text_keys(section: type, prefix: str = "") -> Iterator[str]:
    for name, kind in get_type_hints(section).items():
        if isinstance(kind, type) and is_dataclass(kind):
            yield from _text_keys(kind, f"{prefix}{name}.")
        elif kind in (str, str | None):
            yield prefix + name


_TEXT_KEYS = {*_text_keys(Config), "decoding.prefix"}
_TEXT_KEYS |= {f"logger.{key}" for key in ("save_dir", "project", "entity", "name", "group")}


@dataclass(frozen=True)
class CommandLine:
    flags: list[str]  # with their values
    words: list[str]  # all the rest

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> "CommandLine":
        line = cls([], [])
        for previous, argument in zip(["", *arguments], arguments, strict=False):
            (line.flags if argument.startswith("-") or previous in _FLAGS_WITH_A_VALUE else line.words).append(argument)
        return line

    @property
    def overrides(self) -> list[tuple[str, str]]:
        return [(key, value) for key, _, value in (word.partition("=") for word in self.words)]

    @property
    def config_dirs(self) -> list[Path]:
        parts = [part for flag in self.flags for part in (flag.split("=", 1) if flag.startswith("-") else [flag])]
        return [Path(value) for flag, value in pairwise(parts) if flag in _CONFIG_DIR]

    def for_hydra(self) -> list[str]:
        """Flags first, since Hydra takes none between overrides. Text is quoted, so that it may hold anything."""
        if set(self.flags) & set(_LEFT_TO_HYDRA):
            return [*self.flags, *self.words]
        for word in self.words:
            if "=" not in word and not word.startswith("~"):
                raise SpecDecError(f"{word!r} is not key=value, as in experiment=t5_ende. See --help.")
        sweep = bool({"-m", "--multirun"} & set(self.flags)) or "sweep" in dict(self.overrides)
        return [*self.flags, *(_as_typed(word, sweep) for word in self.words)]


def _as_typed(word: str, sweep: bool) -> str:
    key, equals, value = word.partition("=")
    already = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if not equals or key.lstrip("+") not in _TEXT_KEYS or already or value == "null":
        return word
    if not sweep or key == "output_dir" or lexists(value):  # then a comma is part of the text
        return f"{key}={quoted(value)}"
    if value.startswith("choice("):
        return word
    return f"{key}={','.join(choice if choice == 'null' else quoted(choice) for choice in value.split(','))}"


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
