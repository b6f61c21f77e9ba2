"""The user's cache: whatever can be made again, in folders named for all that went into them."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

from specdec.errors import SpecDecError
from specdec.storage.files import remove_leftovers, replacing
from specdec.storage.records import checksum

_CONTENTS = ".contents"  # beside each folder: the size of every file, and the checksum of each small one
_SMALL = 1 << 24


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "specdec"
    return Path(os.environ.get("SPECDEC_CACHE") or default).expanduser()


def cached(kind: str, ingredients: object, build: Callable[[Path], object]) -> Path:
    """The cache's folder for `ingredients`, filled by `build` on first use, and again if it has been damaged.

    Concurrent callers build it once.
    """
    folder = cache_root() / kind / digest(ingredients)
    if not is_whole(folder):
        from filelock import FileLock  # here, so that a warm start does not wait for it

        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder.with_suffix(".lock")).acquire()
        except OSError as error:
            raise unwritable_cache(folder.parent, error) from error
        with lock:
            if not is_whole(folder):
                remove_leftovers(folder.parent, folder.name)
                with replacing(folder) as temporary:
                    temporary.mkdir()
                    build(temporary)
                    files = filter(Path.is_file, temporary.rglob("*"))
                    contents = {str(file.relative_to(temporary)): _signature(file) for file in files}
                    folder.with_suffix(_CONTENTS).write_text(json.dumps(contents))
    return folder


def is_whole(folder: Path) -> bool:
    """Whether a folder of the cache is there, with its files as they were written."""
    try:
        listed = folder.with_suffix(_CONTENTS)
        contents = json.loads(listed.read_bytes()) if listed.exists() else {}  # release 1.0.0 kept no list
        return folder.is_dir() and all(_signature(folder / name) == signature for name, signature in contents.items())
    except (OSError, ValueError, AttributeError, SpecDecError):
        return False


def _signature(file: Path) -> list[int]:
    size = file.stat().st_size
    return [size, checksum(file)] if size <= _SMALL else [size]


def unwritable_cache(folder: Path, error: OSError) -> SpecDecError:
    return SpecDecError(f"Cannot write to the cache {folder}: {error.strerror}. Set SPECDEC_CACHE to another folder.")


def digest(value: object) -> str:
    """A short hash of anything that JSON can hold. A `Path` in it stands for the file's content."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_content_hash).encode()).hexdigest()[:20]


def _content_hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise SpecDecError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
