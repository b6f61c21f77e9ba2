"""Modules that have moved since a release. Each can still be imported by the name that it had there."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


def _under(old: str, new: str, names: str) -> dict[str, str]:
    return {f"{old}.{name}": f"{new}.{name}" for name in names.split()}


MOVED = {
    **_under("specdec", "specdec.api", "decoder pairing pretrained sources"),
    **_under("specdec", "specdec.cli", "sweeps sweeps.jobs"),
    **_under("specdec.models", "specdec.models.io", "checkpoint fairseq folder hub huggingface locating state_folder"),
    **_under("specdec.data", "specdec.data.corpora", "corpus download standard toy"),
    **_under("specdec.evaluation", "specdec.evaluation.reports", "page plots report tables trace"),
    **_under("specdec.tasks", "specdec.tasks.parts", "benches corpora inputs"),
    **_under("specdec.training", "specdec.training.states", "adapting"),
    **_under("specdec.training", "specdec.training.optimisers", "muon"),
    "specdec.data.fairseq_tokenizers": "specdec.data.tokenizers.fairseq",
    "specdec.data.lines": "specdec.data.formats.lines",
    "specdec.decoding.row": "specdec.decoding.drafters.base",
    "specdec.models.tuning": "specdec.models.backends.selection",
    "specdec.models.spec_drafter": "specdec.models.drafters.spec",
    "specdec.models.state_drafter": "specdec.models.drafters.states",
}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        # An import gives whatever then stands in `sys.modules`, so both names are one module.
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
