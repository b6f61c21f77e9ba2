"""`task=export`: average a training run's best checkpoints, or turn other checkpoints into our model folders."""

from pathlib import Path

from specdec.config import Config
from specdec.data.tokenizers import read_tokenizer
from specdec.errors import SpecDecError
from specdec.models.folder import write_folder
from specdec.pretrained import read_model
from specdec.storage import read_json
from specdec.tasks import inputs
from specdec.training.resuming import BEST_FOLDER, RECIPE_FILE
from specdec.training.selection import average, ranked


def run(config: Config) -> None:
    output_dir = Path(config.output_dir).expanduser()
    if config.trainer.get("max_steps") is not None or (output_dir / RECIPE_FILE).exists():
        _average(output_dir, config.export.average)
    elif config.export.average != 1:
        raise SpecDecError("export.average needs a training run. Give its experiment, or its output_dir.")
    else:
        _convert(config, output_dir)


def _average(output_dir: Path, count: int) -> None:
    if count < 1:
        raise SpecDecError(f"export.average must be at least 1, not {count}.")
    best = ranked(output_dir / BEST_FOLDER)[:count]
    if len(best) < count:
        remedy = "Lower export.average, or train" if best else "Train first,"
        raise SpecDecError(
            f"{output_dir / BEST_FOLDER} holds {len(best)} checkpoints, and export.average is {count}. "
            f"{remedy} with validation.keep_best={count} or more."
        )
    checkpoint, tokenizer = average([one.folder for one in best]), read_tokenizer(best[0].folder)
    # The mean has not been validated, so it carries no score.
    provenance = {key: best[0].provenance[key] for key in ("experiment", "verifier", "recipe")}
    provenance["averaged_updates"] = sorted(one.provenance["updates"] for one in best)
    folder = output_dir / "averaged"
    write_folder(folder, checkpoint.network, checkpoint.generation, tokenizer.files if tokenizer else [], provenance)
    print(folder)


def _convert(config: Config, output_dir: Path) -> None:
    paths = {"verifier": inputs.verifier_path(config), "drafter": inputs.drafter_path(config)}
    # Both are read before either is written, so that a bad drafter leaves no half of a pair.
    models = {role: read_model(path) for role, path in paths.items() if path and path != "copy"}
    for role in models:
        _check_replaceable(output_dir / role)
    for role, (checkpoint, tokenizer) in models.items():
        files = tokenizer.files if tokenizer else []
        write_folder(
            output_dir / role, checkpoint.network, checkpoint.generation, files, {"exported_from": paths[role]}
        )
        print(output_dir / role)


def _check_replaceable(folder: Path) -> None:
    config = folder / "config.json"
    if folder.exists() and not (config.is_file() and "exported_from" in read_json(config).get("provenance", {})):
        raise SpecDecError(f"{folder} exists, and is not an earlier export. Move it, or choose another output_dir.")
