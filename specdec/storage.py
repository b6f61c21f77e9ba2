"""Writing so that an interruption loses nothing, the shared cache, and versioned JSON."""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from specdec.errors import SpecDecError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name. The file or folder written there becomes `path` if the block succeeds."""
    temporary = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.tmp")
    retired = temporary.with_suffix(".old")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        if temporary.is_dir() and path.is_dir():  # a rename cannot replace a folder that has files in it
            path.rename(retired)
        temporary.replace(path)
    except OSError as error:
        raise SpecDecError(
            f"Cannot write {path}: {error.strerror or error}. Check the path, its permissions and free space."
        ) from error
    finally:
        if os.path.isdir(retired) and not path.exists():  # noqa: PTH112 (Path.is_dir raises if not permitted)
            retired.rename(path)
        for leftover in (temporary, retired):
            shutil.rmtree(leftover, ignore_errors=True)
            if os.path.lexists(leftover):
                leftover.unlink()


def ensure_writable(folder: Path) -> None:
    """Fail now, and not after the long work, if results could not be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SpecDecError(f"Cannot write in {folder}: {error.strerror}. Choose another folder.") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, content: dict[str, Any], version: int) -> None:
    write_text(path, json.dumps({"format_version": version, **content}, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path, version: int | None = None) -> dict[str, Any]:
    """Read a JSON object. With `version`, it is a file of ours, in that format or an older one."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise SpecDecError(f"Cannot read {path}: {error.strerror}. Restore the file.") from error
    except (ValueError, RecursionError) as error:
        raise SpecDecError(f"{path} is cut off or is not JSON ({error}). Restore the file.") from error
    if not isinstance(content, dict):
        raise SpecDecError(f"{path} should hold a JSON object. Restore the file.")
    if version is not None:
        check_version(path, content.pop("format_version", None), version)
    return content


def check_version(path: Path | str, found: object, known: int) -> None:
    if not isinstance(found, int):
        raise SpecDecError(f"{path} has no format version, so specdec did not write it. Check the path.")
    if found > known:
        raise SpecDecError(f"{path} has format version {found}, and this specdec reads up to {known}. Upgrade it.")


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The keys of a stored record whose values have changed.

    A key that the record lacks has come with a later release, whose default for it changes nothing.
    """
    return [key for key, value in before.items() if now.get(key) != value]


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "specdec"
    return Path(os.environ.get("SPECDEC_CACHE") or default).expanduser()


def cached(kind: str, ingredients: object, build: Callable[[Path], None]) -> Path:
    """The cache's folder for `ingredients`, filled by `build` on first use. Concurrent callers build it once."""
    folder = cache_root() / kind / digest(ingredients)
    if not folder.is_dir():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder.with_suffix(".lock")).acquire()
        except OSError as error:
            raise SpecDecError(
                f"Cannot write to the cache {folder.parent}: {error.strerror}. Set SPECDEC_CACHE to another folder."
            ) from error
        with lock:
            if not folder.is_dir():
                with replacing(folder) as temporary:
                    temporary.mkdir()
                    build(temporary)
    return folder


def digest(value: object) -> str:
    """A short hash of anything that JSON can hold. A `Path` in it stands for the file's content."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_content_hash).encode()).hexdigest()[:20]


def _content_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
