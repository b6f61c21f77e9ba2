"""From a model's name to its files: a folder, a fairseq file, or a name on the Hugging Face Hub."""

import re
from pathlib import Path

from specdec.errors import SpecDecError
from specdec.models.io import fairseq, hub
from specdec.models.io.huggingface import shards


def locate(name: str | Path, revision: str | None = None) -> Path:
    """The folder or fairseq file that holds the model `name`, downloaded first if it is a Hub name.

    revision: a branch, tag or commit on the Hub. The default is `main`.
    """
    if not (isinstance(name, str | Path) and name):
        raise SpecDecError(f"{name!r:.60} does not name a model. Give a folder, a .pt file or a Hugging Face name.")
    if not (revision is None or (isinstance(revision, str) and revision)):
        raise SpecDecError(f"revision is {revision!r:.60}. Give a branch, a tag or a commit, as a string.")
    try:
        path = _on_disk(Path(name).expanduser())
    except (OSError, RuntimeError) as error:
        raise SpecDecError(f"Cannot open the model {name} ({error}). Check the path and its permissions.") from error
    if path is not None:
        if revision is not None:
            raise SpecDecError(f"{name} is on this disk, and revision={revision!r} is for the Hub. Leave it out.")
        return path
    if isinstance(name, Path) or name.endswith(".pt") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII):
        raise SpecDecError(f"The model {name} does not exist. Check the path.")
    return hub.download(name, revision)


def _on_disk(path: Path) -> Path | None:
    if path.is_file():
        if path.suffix in (".json", ".safetensors", ".bin"):
            raise SpecDecError(f"{path} is only a part of a model. Give the folder that holds its config.json.")
        return path
    if not path.is_dir():
        return None
    if not (path / "config.json").is_file():
        near = [*path.glob("model"), *sorted(path.glob("*.pt"))]
        hint = f"Did you mean {' or '.join(map(str, near[:3]))}?" if near else "Check the path."
        raise SpecDecError(f"{path} has no config.json, so it is not a model folder. {hint}")
    return path


def model_files(name: str | Path) -> list[Path]:
    """The files that make the model `name` what it is."""
    path = locate(name)
    if path.is_file():
        return [path, *fairseq.beside(path, *fairseq.DICTIONARIES, *fairseq.CODES, *fairseq.GPT2_FILES)]
    files = ["config.json", *hub.SIDE_FILES, *shards(path)]
    return [path / file for file in files if (path / file).exists()]
