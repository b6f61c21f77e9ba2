"""Everything that a program may rely on, one line each. `python -m tests.promises.interface` prints today's."""

import dataclasses
import inspect
import re
import tomllib
from operator import attrgetter

import hydra
from omegaconf import OmegaConf

import specdec
from specdec.cli import CONF
from specdec.config import flatten
from specdec.data import datamodule
from specdec.data.batching import Batch
from specdec.decoding.settings import Settings
from specdec.evaluation.analyses import ANALYSES
from specdec.evaluation.systems import SYSTEMS
from specdec.models.huggingface import FAMILIES
from specdec.models.tuning import KERNELS, PRECISIONS
from specdec.tasks.dispatch import TASKS
from tests.runs import ROOT

CALLABLES = {
    "specdec": ["load", "Decoder.generate", "Decoder.stream"],
    "specdec.data.datamodule": ["Corpus", "Corpus.vocabulary", "WMT", "CnnDailyMail", "XSum", "Example"],
}


def lines():
    yield from (f"name specdec.{name}" for name in specdec.__all__ if getattr(specdec, name))
    yield f"name specdec.__version__ {type(specdec.__version__).__name__}"
    for module in (specdec, datamodule):
        for name in CALLABLES[module.__name__]:
            yield from _parameters(f"{module.__name__}.{name}", attrgetter(name)(module))
    yield from (
        f"field Generation.{field.name} at {n}" for n, field in enumerate(dataclasses.fields(specdec.Generation))
    )
    yield from (f"field Batch.{name}" for name in Batch.__annotations__)
    yield from (f"setting {field.name} = {field.default!r}" for field in dataclasses.fields(Settings))
    choices = {"task": TASKS, "precision": PRECISIONS, "kernels": KERNELS, "family": FAMILIES}
    for kind, names in (choices | {"system": SYSTEMS, "analysis": ANALYSES}).items():
        yield from (f"{kind} {name}" for name in names)

    yield from (f"key {key}" for key in dict.fromkeys(key for logger in ("csv", "wandb") for key in _keys(logger)))
    files = sorted(file.relative_to(CONF) for file in CONF.glob("*/**/*.yaml"))
    yield from (f"group {file.parent.as_posix()}={file.stem}" for file in files)
    targets = re.findall(r"^([\w -]+):.*## ", (ROOT / "Makefile").read_text(encoding="utf-8"), re.MULTILINE)
    yield from (f"make {target}" for line in targets for target in line.split())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    yield from (f"extra {name}" for name in project["optional-dependencies"])
    yield from (f"command {name}" for name in project["scripts"])
    source = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "specdec").rglob("*.py"))
    yield from (f"variable {name}" for name in sorted(set(re.findall(r'"(SPECDEC_\w+)"', source))))


def _parameters(name, function):
    yield f"callable {name}"
    parameters = (one for one in inspect.signature(function).parameters.values() if one.name != "self")
    for place, one in enumerate(parameters):
        how = f"at {place}" if one.kind == one.POSITIONAL_OR_KEYWORD else one.kind.description
        yield f"parameter {name}({one.name}) {how}{'' if one.default is one.empty else f' = {one.default!r}'}"


def _keys(logger):
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        config = OmegaConf.to_container(hydra.compose("config", [f"logger={logger}"]))
    tables = [f"{name}.{key}" for name, part in config.items() if isinstance(part, dict) for key in part]
    return [*flatten(config), *tables]  # `flatten` leaves out a key that holds an empty table


if __name__ == "__main__":
    print(*lines(), sep="\n")
