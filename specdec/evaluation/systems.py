"""The systems that an evaluation compares. All run on the same tuned verifier."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from specdec.decoding.engine import Engine
from specdec.decoding.request import Request
from specdec.decoding.settings import Settings
from specdec.errors import SpecDecError, unknown

SYSTEMS = ("greedy", "beam", "specdec", "specdec_relaxed", "drafter_only")
NEED_A_DRAFTER = SYSTEMS[2:]
_CHOSEN_BY_SYSTEM = ("beta", "tau", "num_beams")


@dataclass(frozen=True)
class System:
    engine: Engine
    settings: Settings
    verify: bool = True

    def __call__(self, sources: Sequence[list[int]]) -> list[Request]:
        return self.engine.generate(sources, self.settings, self.verify)


def drafter_network(engine: Engine) -> nn.Module | None:
    """The drafter's weights, if it has any, whether or not copying has been added to it."""
    return getattr(getattr(engine.drafter, "model", engine.drafter), "network", None)


def system_settings(
    names: Sequence[str], shared: Mapping[str, Any], num_beams: int, beta: int, tau: float
) -> dict[str, dict[str, Any]]:
    """The checked settings of each named system: the `shared` ones, and those that make it what it is."""
    shared = {"batch_size": 1} | {name: value for name, value in shared.items() if value is not None}
    Settings.resolve(shared)
    for name in _CHOSEN_BY_SYSTEM:
        if name in shared:
            raise SpecDecError(f"In an evaluation each system has its own {name}. Set evaluation.{name} instead.")
    if shared.get("do_sample"):
        raise SpecDecError("An evaluation compares systems that do not sample. Use task=generate to sample.")
    own: dict[str, dict[str, Any]] = {
        "greedy": {"block_size": 0},
        "beam": {"block_size": 0, "num_beams": num_beams},
        "specdec": {},
        "specdec_relaxed": {"beta": beta, "tau": tau},
        "drafter_only": {},
    }
    for name in names:
        if name not in own:
            raise unknown("system", name, SYSTEMS)
        Settings.resolve(shared | own[name])
    return {name: shared | own[name] for name in SYSTEMS if name in names}


def title(name: str, num_beams: int, beta: int, tau: float) -> str:
    titles = {
        "beam": f"beam {num_beams}",
        "specdec": "SpecDec strict",
        "specdec_relaxed": f"SpecDec relaxed β={beta} τ={tau:g}",
        "drafter_only": "drafter only",
    }
    return titles.get(name, name)
