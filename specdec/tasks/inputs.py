"""The models that a config names, with a remedy for whichever is missing."""

import logging
from pathlib import Path

from hydra.utils import instantiate

from specdec.api.decoder import Decoder, load
from specdec.api.pairing import DrafterName, split_drafter
from specdec.config import Config
from specdec.errors import SpecDecError
from specdec.installation import CONF, PROGRAM
from specdec.models.backends.selection import choose_kernels, choose_precision
from specdec.models.devices import find_device

log = logging.getLogger(__name__)


def verifier_path(config: Config) -> str:
    if not config.verifier.path:
        raise SpecDecError("There is no verifier. Set verifier.path, or choose an experiment (see --help).")
    return _trained(config.verifier.path, "verifier")


def drafter_path(config: Config) -> str | None:
    path = config.drafter.named
    return path and _trained(path, "drafter")


def drafter(config: Config) -> DrafterName:
    """`drafter.function` takes the place of `drafter.path`, which an experiment may have set."""
    if not config.drafter.function:
        return drafter_path(config)
    function = instantiate(config.drafter.function, _convert_="all")
    if not callable(function):
        raise SpecDecError("drafter.function makes nothing that can be called. Give a `_target_`, as in the manual.")
    return function


def drafter_precision(config: Config) -> str:
    """What `drafter_precision` means on this device."""
    device = find_device(config.device)
    return choose_precision(config.drafter_precision, choose_kernels(device), device, for_drafter=True)


def experiment_behind(path: str) -> str | None:
    """The experiment of ours that leaves its model at `path`, if any."""
    match Path(path).parts:
        case ("outputs", experiment, "model") if (CONF / "experiment" / f"{experiment}.yaml").exists():
            return experiment
    return None


def _trained(path: str, role: str) -> str:
    model = str(split_drafter(path)[0] or path)
    if (experiment := experiment_behind(model)) and not Path(model).exists():
        raise SpecDecError(
            f"There is no {role} in {model}. Train it with `{PROGRAM} experiment={experiment}`, or set {role}.path."
        )
    return path


def load_decoder(config: Config, with_drafter: bool = True) -> Decoder:
    verifier, guesser = verifier_path(config), drafter(config) if with_drafter else None
    decoder = load(
        verifier, guesser, device=config.device, precision=config.precision, drafter_precision=config.drafter_precision
    )
    log.info(
        "Loaded %s%s on %s, with %s kernels",
        verifier,
        f" and the drafter {(config.drafter.function or {}).get('_target_', guesser)}" if guesser else "",
        decoder.engine.verifier.device,
        decoder.kernels,
    )
    return decoder
