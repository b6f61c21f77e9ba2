"""Fetching a model from the Hugging Face Hub. A model that is in the cache loads with no network."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from specdec.errors import SpecDecError
from specdec.models.io.folder import MODEL_TYPE, model_type
from specdec.models.io.huggingface import WEIGHT_FILES, check_family, shards
from specdec.storage.cache import cache_root, digest
from specdec.storage.records import read_json, read_record, write_record

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
SIDE_FILES = (  # a model has some of these
    "generation_config.json",
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
    *("vocab.json", "merges.txt"),
    *("dictionary.json", "dict.txt", "bpe.codes", "encoder.json", "vocab.bpe"),
)
_PATIENCE = 3  # seconds to wait for the Hub when the cache could do without it


def download(name: str) -> Path:
    """The folder in the Hub's cache that holds the model `name`."""
    folder = _cached_weights(name)
    if folder is not None:
        if _is_complete(folder):
            return folder
        # Another library filled the cache, perhaps with less than we read. That will do if no more is to be had.
        with suppress(SpecDecError):
            _knock(name, "config.json", _PATIENCE)
            return _download(name)
        return folder
    _knock(name, "config.json")
    return _download(name)


def download_file(name: str, file: str) -> Path:
    if not isinstance(_in_cache(name, file), str):
        _knock(name, file)
    path = _fetch(name, file)
    if path is None:
        raise SpecDecError(f"{name} on the Hugging Face Hub has no {file}. Check the name, or give a folder.")
    return path


def _download(name: str) -> Path:
    config = download_file(name, "config.json")
    if not str(model_type(config.parent)).startswith(MODEL_TYPE):  # either kind of specdec's own folders
        check_family(read_json(config), name)
    files = [config, *filter(None, (_fetch(name, file) for file in SIDE_FILES))]
    if _cached_weights(name) is None:
        log.info("Downloading %s", name)
    weights = _weights(name) or next(filter(None, (_fetch(name, file) for file in WEIGHT_FILES)), None)
    if weights is None:
        raise SpecDecError(f"{name} has no PyTorch or safetensors weights. Choose another checkpoint.")
    files += [weights, *(download_file(name, shard) for shard in shards(weights))]
    if any(file.parent != config.parent for file in files):  # the model has changed since some were cached
        files = [download_file(name, file.name) for file in files]
    folder = files[0].parent
    with suppress(SpecDecError):  # without this record, the next load only asks the Hub again
        write_record(_record(folder), {"files": sorted({file.name for file in files})}, FORMAT_VERSION)
    return folder


def _record(folder: Path) -> Path:
    """Where the files of a whole download are listed. The Hub's cache cannot say which a mirror lacked."""
    return cache_root() / "hub" / f"{digest([str(folder), SIDE_FILES])}.json"


def _is_complete(folder: Path) -> bool:
    with suppress(SpecDecError, KeyError, TypeError):
        return all((folder / file).exists() for file in read_record(_record(folder), FORMAT_VERSION)["files"])
    return False


def _cached_weights(name: str) -> Path | None:
    """The model's folder, if the cache holds its config and all its weights."""
    weights = _weights(name)
    if weights and all((weights.parent / file).exists() for file in ("config.json", *shards(weights))):
        return weights.parent
    return None


def _weights(name: str) -> Path | None:
    return next((Path(path) for file in WEIGHT_FILES if isinstance(path := _in_cache(name, file), str)), None)


def _in_cache(name: str, file: str) -> object:
    """A path, or `None` if the cache does not know, or else a mark that there is no such file."""
    from huggingface_hub import try_to_load_from_cache

    try:
        return try_to_load_from_cache(name, file)
    except ValueError as error:
        raise SpecDecError(f"{name} is neither a folder nor a model's name ({error}). Check it.") from error


def _knock(name: str, file: str, timeout: float | None = None) -> None:
    """Fail at once if there is no network. A download would keep trying."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(name, file), timeout=timeout or constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        if not any(status == 429 or status >= 500 for status in _statuses(error)) or timeout:  # these may pass
            raise _failure(name, file, error) from error


def _fetch(name: str, file: str) -> Path | None:
    from huggingface_hub import hf_hub_download

    known = _in_cache(name, file)
    if known is not None:
        return Path(known) if isinstance(known, str) else None
    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        if 404 in _statuses(error):
            return None
        raise _failure(name, file, error) from error


def _statuses(error: BaseException | None) -> Iterator[int]:
    """The client takes a mirror's plain 404, which lacks the Hub's own error header, for a network failure."""
    while error is not None:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            yield status
        error = error.__cause__


def _failure(name: str, file: str, error: Exception) -> SpecDecError:
    status = next(_statuses(error), None)
    if status in (401, 403, 404):
        return SpecDecError(
            f"{name} is not a folder here, and the Hugging Face Hub will not give its {file} (HTTP {status}). "
            "Check the name, and for a private or gated model your access (`hf auth login`)."
        )
    return SpecDecError(
        f"{name} is not a folder here, and downloading its {file} from the Hugging Face Hub failed "
        f"({type(error).__name__}: {error!s:.150}). Check the network and free space, or give a folder."
    )
