"""From a model's name or path to its checkpoint, by way of the Hugging Face Hub where needed."""

import logging
import re
from pathlib import Path

from specdec.errors import SpecDecError
from specdec.models.checkpoint import Checkpoint
from specdec.models.folder import MODEL_TYPE, read_folder
from specdec.models.huggingface import WEIGHT_FILES, check_family, read_huggingface, shards, weight_file
from specdec.storage import read_json

log = logging.getLogger(__name__)

_SIDE_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "spiece.model",
    "sentencepiece.model",
    "vocab.json",
    "merges.txt",
)


def read_checkpoint(folder: Path) -> Checkpoint:
    ours = read_json(folder / "config.json").get("model_type") == MODEL_TYPE
    return read_folder(folder) if ours else read_huggingface(folder)


def locate(name: str | Path) -> Path:
    """The folder that holds the model `name`, downloaded first if it is a Hub name."""
    path = Path(name).expanduser()
    if path.is_file():
        raise SpecDecError(f"{name} is a file. Give the model's folder, which holds config.json.")
    if path.is_dir():
        if not (path / "config.json").is_file():
            hint = f"Did you mean {path / 'model'}?" if (path / "model").is_dir() else "Check the path."
            raise SpecDecError(f"{name} has no config.json, so it is not a model folder. {hint}")
        return path
    if isinstance(name, Path) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII):
        raise SpecDecError(f"The model folder {name} does not exist. Check the path.")
    return _download(name)


def model_files(name: str | Path) -> list[Path]:
    """The files that make the model `name` what it is."""
    folder = locate(name)
    files = ["config.json", *_SIDE_FILES, *shards(weight_file(folder))]
    return [folder / file for file in files if (folder / file).exists()]


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def fetch(file: str) -> Path | None:
        # The cache answers first, also for files known to be absent: a second load needs no network.
        known = try_to_load_from_cache(name, file)
        if known is not None:
            return Path(known) if isinstance(known, str) else None
        try:
            return Path(hf_hub_download(name, file))
        except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
            if _not_found(error):
                return None
            if file in _SIDE_FILES and _weights_cached(name):
                return None  # offline, with a cache that another library filled with only what it needed
            raise SpecDecError(
                f"{name} is not a folder here, and downloading {file} from the Hugging Face Hub failed "
                f"({type(error).__name__}). Check the name, the network and your access, or give a folder."
            ) from error

    config = fetch("config.json")
    if config is None:
        raise SpecDecError(f"{name} is neither a folder nor a model on the Hugging Face Hub. Check the name.")
    if read_json(config).get("model_type") != MODEL_TYPE:
        check_family(read_json(config), name)
    for file in _SIDE_FILES:
        fetch(file)
    if not _weights_cached(name):
        log.info("Downloading %s", name)
    weights = next(filter(None, map(fetch, WEIGHT_FILES)), None)
    if weights is None:
        raise SpecDecError(f"{name} has no PyTorch or safetensors weights. Choose another checkpoint.")
    for shard in shards(weights):
        fetch(shard)
    return weights.parent


def _not_found(error: BaseException | None) -> bool:
    """The client takes a mirror's plain 404, which lacks the Hub's own error header, for a network failure."""
    if error is None:
        return False
    return getattr(getattr(error, "response", None), "status_code", None) == 404 or _not_found(error.__cause__)


def _weights_cached(name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return any(isinstance(try_to_load_from_cache(name, file), str) for file in WEIGHT_FILES)
