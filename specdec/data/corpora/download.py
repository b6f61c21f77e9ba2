"""Downloading one file, so that an interruption keeps what has arrived."""

import hashlib
import http.client
import os
import re
import time
import urllib.error
import urllib.request
from pathlib import Path

from specdec.console import progress
from specdec.data.formats.lines import GZIP_MARK
from specdec.errors import SpecDecError
from specdec.storage.records import read_record, write_record

FORMAT_VERSION = 1
_TIMEOUT = 20  # seconds of silence
_PAUSES = (0.5, 2.0)  # seconds before each new try, while no byte arrives
_MEBIBYTE = 1 << 20
_MARKS = {".parquet": b"PAR1", ".gz": GZIP_MARK, ".tgz": GZIP_MARK}
_PASSING = (408, 416, 429, 500, 502, 503, 504)  # statuses that another try may get past


class DownloadError(SpecDecError):
    """The message is the cause alone. The caller knows the remedy."""


def download(url: str, file: Path, md5: str | None = None) -> None:
    """Fetch `url` as `file`, going on from an earlier attempt. The caller holds a lock on it."""
    part, record = Path(f"{file}.part"), Path(f"{file}.part.json")
    pauses, most = iter(_PAUSES), _size(part)
    while True:
        try:
            _go_on(url, part, record)
            break
        except (OSError, http.client.HTTPException, ValueError) as error:
            if _size(part) > most:
                pauses, most = iter(_PAUSES), _size(part)
                continue
            lasting = isinstance(error, urllib.error.HTTPError) and error.code not in _PASSING
            if lasting or (pause := next(pauses, None)) is None:
                raise DownloadError(f"{url} cannot be fetched ({error})") from error
            time.sleep(pause)

    with part.open("rb") as content:
        right = content.read(4).startswith(_MARKS.get(file.suffix, b""))  # not so a proxy's page for signing in
        content.seek(0)
        if md5:
            right &= hashlib.file_digest(content, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() == md5
    if right:
        part.replace(file)
    part.unlink(missing_ok=True)
    record.unlink(missing_ok=True)
    if not right:
        raise DownloadError(f"what came from {url} is damaged or is another file")


def _go_on(url: str, part: Path, record: Path) -> None:
    """Add to `part` if the server still has the file that it began as, and otherwise start again."""
    have, known = _size(part), _recorded(record)
    headers = {"User-Agent": "specdec"}
    if have and known.get("url") == url and known.get("version"):
        headers["Range"] = f"bytes={have}-"
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=_TIMEOUT)
    except urllib.error.HTTPError as error:
        error.close()
        if error.code == 416:  # the file is no longer than `part`
            part.unlink(missing_ok=True)
        raise
    with response:
        version = response.headers["ETag"] or response.headers["Last-Modified"]
        if response.status == 206:
            span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers["Content-Range"] or "")
            if not span or int(span[1]) != have or version != known.get("version"):
                part.unlink(missing_ok=True)
                raise ValueError("it has changed on the server")
            total = int(span[2])
        else:
            have, total = 0, int(response.headers["Content-Length"] or 0)
            part.write_bytes(b"")
            write_record(record, {"url": url, "version": version}, FORMAT_VERSION)
        title = f"Downloading {part.stem} (MiB)"
        with part.open("ab") as file, progress(title, total // _MEBIBYTE or None, have // _MEBIBYTE) as advance:
            while chunk := response.read1(_MEBIBYTE):
                file.write(chunk)
                advance((have + len(chunk)) // _MEBIBYTE - have // _MEBIBYTE)
                have += len(chunk)
            file.flush()
            os.fsync(file.fileno())
    if total and have != total:
        raise ConnectionError(f"it broke off after {have:,} of {total:,} bytes")


def _recorded(record: Path) -> dict[str, object]:
    try:
        return read_record(record, FORMAT_VERSION)
    except SpecDecError:  # absent or unreadable: the download starts again
        return {}


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0
