"""Reading lines of text as people save them."""

import codecs
import gzip
import itertools
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

from specdec.errors import SpecDecError

MAX_LINE_LENGTH = 1_000_000  # characters
GZIP_MARK = b"\x1f\x8b"
UNFINISHED = "\ufffd"  # how the first bytes of a character read until its last has come
_CHUNK = 1 << 16
_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


@contextmanager
def open_binary(path: Path) -> Iterator[BufferedIOBase]:
    """The bytes of `path`, unzipped. The content decides that, since browsers unzip files without renaming them."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise SpecDecError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    with file:
        start = file.peek(2)[:2]
        yield gzip.GzipFile(fileobj=file) if start and GZIP_MARK.startswith(start) else file


def read_chunk(stream: BufferedIOBase, name: str) -> bytes:
    """The bytes that have arrived: none only at the end."""
    try:
        return stream.read1(_CHUNK)
    except (OSError, EOFError, zlib.error) as error:
        raise SpecDecError(f"{name} is cut off or damaged ({error}). Copy it again.") from error


def decoded(chunks: Iterable[bytes], name: str, encoding: str = "utf-8") -> Iterator[str]:
    """The text in `chunks`, which is in `encoding` unless a byte-order mark says otherwise."""
    chunks, head = iter(chunks), b""
    while any(mark != head and mark.startswith(head) for mark, _ in _MARKS) and (more := next(chunks, b"")):
        head += more
    encoding = next((marked for mark, marked in _MARKS if head.startswith(mark)), encoding)
    decoder, lines = codecs.getincrementaldecoder(encoding)(), 1
    for chunk in itertools.chain([head], chunks, [b""]):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            lines += error.object[: error.start].count(b"\n")
            raise SpecDecError(f"{name}, line {lines}, is not {encoding.upper()}. Save it as UTF-8.") from error
        if "\0" in text:
            lines += text.partition("\0")[0].count("\n")
            raise SpecDecError(
                f"{name}, line {lines}, holds a zero byte: it is binary, or UTF-16 with no byte-order mark. "
                "Save it as UTF-8 text."
            )
        lines += text.count("\n")
        yield text


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    with open_binary(path) as stream:
        yield from itertools.chain.from_iterable(arriving_lines(stream, str(path), encoding))


def arriving_lines(stream: BufferedIOBase, name: str, encoding: str | None = None) -> Iterator[list[str]]:
    """Yield lines in groups as they arrive, so that a pipe is answered without waiting for its end.

    Only a line feed or CRLF ends a line. Text is UTF-8 unless a byte-order mark says otherwise, and comes
    out with its accents composed (NFC).
    """
    pending, count = "", 0
    for text in decoded(iter(lambda: read_chunk(stream, name), b""), name, encoding or "utf-8"):
        *lines, pending = (pending + text).split("\n")
        # Any other line lies within one chunk, which is far below the limit.
        for number, line in ((count + 1, lines[0] if lines else ""), (count + len(lines) + 1, pending)):
            if len(line.removesuffix("\r")) > MAX_LINE_LENGTH:
                _check_line_ends(line, name)
                raise too_long(f"{name}, line {number},")
        count += len(lines)
        if lines:
            yield _tidied(lines)
    if pending.strip("\ufeff\x1a"):  # DOS ends a file with Ctrl-Z
        if not count:
            _check_line_ends(pending, name)
        yield _tidied([pending.rstrip("\x1a")])


def one_line(text: str) -> str:
    """`text` with a space for whatever any reader might take for a line break."""
    return " ".join(text.splitlines())


def too_long(place: str) -> SpecDecError:
    return SpecDecError(f"{place} has over {MAX_LINE_LENGTH:,} characters. Split it up.")


def clean(text: str, place: str) -> str:
    """Text from a field or an element, in the form and within the limit of a line of a text file."""
    if len(text) > MAX_LINE_LENGTH:
        raise too_long(place)
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n")).strip()


def _tidied(lines: list[str]) -> list[str]:
    return [unicodedata.normalize("NFC", line.rstrip("\r").lstrip("\ufeff")) for line in lines]


def _check_line_ends(line: str, name: str) -> None:
    if "\r" in line.rstrip("\r"):
        raise SpecDecError(f"{name} ends its lines with carriage returns alone. Save it with line feeds.")
