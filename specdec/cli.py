"""The command line. Hydra composes the config here, and tasks get it as plain dataclasses."""

import importlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from specdec.config import Config, flatten
from specdec.console import log_to_stderr
from specdec.errors import SpecDecError, unknown

TASKS = ("prepare", "train", "distill", "evaluate", "generate", "export")

_PACKAGE = Path(__file__).resolve().parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # in a wheel, or a checkout
_TEXT_KEYS = re.compile(r"\+{0,2}(input|output|output_dir|\w+\.path|data\.(root|train|valid|test)|decoding\.prefix)")

ConfigStore.instance().store(name="schema", node=Config)


def main() -> None:
    typed = sys.argv
    sweep = bool({"-m", "--multirun"} & set(typed))
    sys.argv = [typed[0], *(_quoted(argument, sweep) for argument in typed[1:])]
    # Hydra prints its own account of an error unless told to let it through.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        with _plain_exits():
            hydra.main(str(CONF), "config", version_base="1.3")(_run)()
    finally:
        sys.argv = typed


@contextmanager
def _plain_exits() -> Iterator[None]:
    """End with a message alone, and no traceback, when the fault is not the program's."""
    try:
        yield
    except SpecDecError as error:
        sys.exit(str(error))
    except (HydraException, OmegaConfBaseException) as error:
        sys.exit(str(_explained(error)))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


@_plain_exits()  # here too, or Hydra would print a line of its own first
def _run(composed: DictConfig) -> None:
    config = cast(Config, OmegaConf.to_object(composed))
    if config.task not in TASKS:
        raise unknown("task", config.task, TASKS)
    log_to_stderr(logging.INFO)
    if config.threads is not None:
        if config.threads < 1:
            raise SpecDecError(f"threads must be at least 1, not {config.threads}.")
        importlib.import_module("torch").set_num_threads(config.threads)
    task = importlib.import_module(f"specdec.tasks.{config.task}")
    if config.task in ("train", "evaluate"):
        task.run(config, partial(hydra.utils.instantiate, composed.logger))
    else:
        task.run(config)


def _quoted(argument: str, sweep: bool) -> str:
    """Quote a path or a prefix, so that Hydra's grammar leaves its accents, spaces and brackets alone."""
    key, equals, value = argument.partition("=")
    already = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if not equals or not _TEXT_KEYS.fullmatch(key) or already or value == "null":
        return argument
    choices = value.split(",") if sweep else [value]
    return f"{key}={','.join(QuotedString(choice, Quote.single).with_quotes() for choice in choices)}"


def _explained(error: Exception) -> SpecDecError:
    if isinstance(error, MissingConfigException):
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        return unknown(group or "config", name, error.options or [])
    if misspelt := re.match(r"Could not override '([^']+)'", str(error)):
        return unknown("key", misspelt[1], _declared_keys())
    parts = (error, error.__cause__ or error.__context__)
    lines = dict.fromkeys(str(part).split("\n")[0] for part in parts if part is not None and str(part))
    return SpecDecError(f"Bad setting: {': '.join(lines)}")


def _declared_keys() -> list[str]:
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        defaults = OmegaConf.to_container(hydra.compose("config"))
    return ["experiment", "model", "logger", *flatten(cast(dict, defaults))]
