"""`objective`: the figure by which a sweeper, such as Optuna's, chooses the values of its next job."""

import logging
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from specdec.errors import SpecDecError

log = logging.getLogger(__name__)

_OPTIMISERS = re.compile(r"hydra_(optuna|nevergrad|ax)_sweeper")


@dataclass(frozen=True)
class Search:
    """A sweep whose sweeper optimises."""

    objective: str
    fixed: frozenset[str]  # the keys that were typed with one value

    @classmethod
    def of(cls, config: DictConfig) -> "Search | None":
        if not _OPTIMISERS.search(config.hydra.sweeper._target_):
            return None
        if not config.objective:
            raise SpecDecError("This sweeper needs a figure to optimise, as in objective=valid/tokens_per_round.")
        if _is_a_rank(config.trainer.get("num_nodes")):  # only the first has figures, so each would go its own way
            raise SpecDecError(
                "A search runs once, not on every rank. Start it alone, and give its jobs ranks with trainer.devices "
                "or with hydra/launcher=slurm."
            )
        logging.getLogger("hydra_plugins").setLevel(logging.ERROR)  # it would blame a failed job for returning None
        typed = OverridesParser.create().parse_overrides(list(config.hydra.overrides.task))
        return cls(config.objective, frozenset(one.key_or_group for one in typed if not one.is_sweep_override()))

    def chosen(self, overrides: dict[str, str]) -> dict[str, str]:
        """The values that the sweeper chose for a job."""
        return {key: value for key, value in overrides.items() if key not in self.fixed}

    def report_best(self, folder: Path) -> None:
        """Hydra's sweepers write it down, and tell it to a log that is off."""
        if (file := folder / "optimization_results.yaml").exists():
            log.info("The best %s, from %s:\n%s", self.objective, file, OmegaConf.to_yaml(OmegaConf.load(file)).strip())


def _is_a_rank(nodes: int | None) -> bool:
    from specdec.cluster.environments import Srun, Torchrun  # Lightning is slow to import

    by_hand = "LOCAL_RANK" in os.environ or ("NODE_RANK" in os.environ and nodes not in (None, 1))
    return by_hand or Torchrun.detect() or Srun.detect()


def objective_value(objective: str, figures: dict[str, float]) -> float | None:
    """None, which a sweeper takes for a failure, if the figure is not a finite number."""
    if objective not in figures:
        known = f"Choose from: {', '.join(figures)}." if figures else "This task has no figures."
        raise SpecDecError(f"Unknown objective {objective!r}. {known}")
    return figures[objective] if math.isfinite(figures[objective]) else None
