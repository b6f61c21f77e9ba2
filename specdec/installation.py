"""Where this copy of specdec lies, and so how it is run: in a checkout, or installed from a wheel."""

from pathlib import Path

from specdec.errors import SpecDecError

_PACKAGE = Path(__file__).resolve().parent

CHECKOUT = None if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent  # a wheel has the configs inside the package
CONF = (CHECKOUT or _PACKAGE) / "conf"
PROGRAM = "python run.py" if CHECKOUT else "specdec"

EXTRAS = {
    "dashboard": "wandb-workspaces",
    "optuna": "hydra-optuna-sweeper 'sqlalchemy<2'",
    "parallel": "hydra-joblib-launcher",
    "serve": "fastapi uvicorn python-multipart prometheus-client",
    "slurm": "hydra-submitit-launcher",
}


def missing_extra(feature: str, extra: str) -> SpecDecError:
    return SpecDecError(f"{feature} needs the extra {extra!r}. Install it with: pip install {EXTRAS[extra]}")
