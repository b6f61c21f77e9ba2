"""Reading lines of text as people save them."""

import codecs
import gzip
import itertools
import unicodedata
import zlib
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path

from specdec.errors import SpecDecError

MAX_LINE_LENGTH = 1_000_000  # characters
_CHUNK = 1 << 16
_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def open_binary(path: Path) -> BufferedIOBase:
    try:
        return gzip.open(path) if path.suffix == ".gz" else path.open("rb")
    except OSError as error:
        raise SpecDecError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_lines(path: Path) -> Iterator[str]:
    with open_binary(path) as stream:
        yield from itertools.chain.from_iterable(arriving_lines(stream, str(path)))


def arriving_lines(stream: BufferedIOBase, name: str) -> Iterator[list[str]]:
    """Yield lines in groups as they arrive, so that a pipe is answered without waiting for its end.

    Only a line feed or CRLF ends a line. Text is UTF-8 unless a byte-order mark says otherwise, and comes
    out with its accents composed (NFC).
    """
    decoder, pending, count = None, "", 0
    while True:
        try:
            chunk = stream.read1(_CHUNK)
        except (OSError, EOFError, zlib.error) as error:
            raise SpecDecError(f"{name} is cut off or damaged ({error}). Copy it again.") from error
        if decoder is None:
            encoding = next((encoding for mark, encoding in _MARKS if chunk.startswith(mark)), "utf-8")
            decoder = codecs.getincrementaldecoder(encoding)()
        try:
            *lines, pending = (pending + decoder.decode(chunk, final=not chunk)).split("\n")
        except UnicodeDecodeError as error:
            number = count + error.object[: error.start].count(b"\n") + 1
            raise SpecDecError(f"{name}, line {number}, is not {encoding.upper()}. Save it as UTF-8.") from error
        if not chunk and pending.strip("\ufeff"):
            lines.append(pending)
        for number, line in enumerate([*lines, pending], count + 1):
            _check(line, name, number)
        count += len(lines)
        if lines:
            yield [unicodedata.normalize("NFC", line.rstrip("\r").lstrip("\ufeff")) for line in lines]
        if not chunk:
            if count == 1 and "\r" in pending.rstrip("\r"):
                raise SpecDecError(f"{name} ends its lines with carriage returns alone. Save it with line feeds.")
            return


def one_line(text: str) -> str:
    """`text` with a space for whatever any reader might take for a line break."""
    return " ".join(text.splitlines())


def _check(line: str, name: str, number: int) -> None:
    if len(line) > MAX_LINE_LENGTH:
        raise SpecDecError(f"{name}, line {number}, has over {MAX_LINE_LENGTH:,} characters. Split it up.")
    if "\0" in line:
        raise SpecDecError(
            f"{name}, line {number}, holds a zero byte: it is binary, or UTF-16 with no byte-order mark. "
            "Save it as UTF-8 text."
        )
