"""TMX translation memories and WMT's XML test sets."""

import codecs
import logging
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from specdec.data.formats.base import Split, TextPair
from specdec.data.formats.lines import MAX_LINE_LENGTH, clean, decoded, open_binary, read_chunk, too_long
from specdec.errors import SpecDecError

log = logging.getLogger(__name__)

MAX_NESTING = 100
_NATIVE_CODES = {"bpt", "ept", "it", "ph", "ut"}  # these hold the formatting of the original document, not its text


class Xml(Split):
    """A TMX file's `tu` elements hold one pair each, and a WMT file's `doc` elements many."""

    def pairs(self) -> Iterator[TextPair]:
        [file] = self.files
        languages: dict[str, None] = {}
        paired = suites = 0
        for unit in _Units(file):
            versions = [child for child in unit if child.tag in ("tuv", "src", "ref")]
            languages |= dict.fromkeys(version.get("lang", "") for version in versions)
            source, target = (_segments(_in_language(versions, side), file) for side in self.sides)
            if "testsuite" in unit.attrib and not (source and target):
                suites += len(source or target)
                continue
            paired += bool(source and target)
            if unit.tag == "tu":
                yield "".join(source.values()), "".join(target.values())
            else:
                yield from ((source.get(key, ""), target.get(key, "")) for key in source | target)
        if not languages:
            raise SpecDecError(
                f"{file} has no <tu> as in TMX and no <doc> with a <src> as in WMT's XML. Check the path."
            )
        if not paired:
            raise self.lacking(str(file), "languages", languages)
        if suites:
            log.info("%s: %d segments of test suites have no reference and are not part of the test set", file, suites)


def unwrapped(text: str, file: Path) -> str:
    """The text of a segment, without the line breaks and indentation of the file."""
    return " ".join(filter(None, map(str.strip, clean(text, f"A segment of {file}").split("\n"))))


def _in_language(versions: list[Element], language: str) -> Element | None:
    """The first version in `language`, or else in a regional form of it."""
    wanted = language.lower().replace("_", "-")
    codes = [(version.get("lang", "").strip().lower().replace("_", "-"), version) for version in versions]
    exact = (version for code, version in codes if code == wanted)
    return next(chain(exact, (version for code, version in codes if code.startswith(f"{wanted}-"))), None)


def _segments(version: Element | None, file: Path) -> dict[str, str]:
    segments: dict[str, str] = {}
    for number, segment in enumerate([] if version is None else version.iter("seg"), 1):
        key = segment.get("id", str(number)).strip()
        if key in segments:
            raise SpecDecError(f"A document in {file} has two segments with the id {key!r}. Number them apart.")
        segments[key] = unwrapped(_inner_text(segment), file)
    return segments


def _inner_text(element: Element) -> str:
    inner = (("" if child.tag in _NATIVE_CODES else _inner_text(child)) + (child.tail or "") for child in element)
    return (element.text or "") + "".join(inner)


class _Units:
    """The `tu` and `doc` elements of a file, one at a time. No entity is expanded and nothing else is opened."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.finished: list[Element] = []
        self.builder: TreeBuilder | None = None
        self.depth = self.unit_depth = self.since_tag = 0
        self.parser = parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._data
        parser.EntityDeclHandler = parser.SkippedEntityHandler = self._entity

    def __iter__(self) -> Iterator[Element]:
        try:
            for text in _xml_text(self.file):
                self.since_tag += len(text)
                self.parser.Parse(text, False)
                if self.since_tag > MAX_LINE_LENGTH:
                    raise too_long(self._place())
                yield from self.finished
                self.finished.clear()
            self.parser.Parse("", True)
        except expat.ExpatError as error:
            raise SpecDecError(f"{self.file} is cut off or is not XML ({error}). Mend it or copy it again.") from error
        yield from self.finished

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        self.depth, self.since_tag = self.depth + 1, 0
        if self.depth > MAX_NESTING:
            raise SpecDecError(f"{self._place()} nests elements over {MAX_NESTING} deep. Flatten it.")
        if self.builder is None and _local(name) in ("tu", "doc"):
            self.builder, self.unit_depth = TreeBuilder(), self.depth
        if self.builder is not None:
            self.builder.start(_local(name), {_local(key): value for key, value in attributes.items()})

    def _data(self, text: str) -> None:
        if self.builder is not None:
            self.builder.data(text)

    def _end(self, name: str) -> None:
        if self.builder is not None:
            element = self.builder.end(_local(name))
            if self.depth == self.unit_depth:
                self.finished.append(element)
                self.builder = None
        self.depth, self.since_tag = self.depth - 1, 0

    def _entity(self, name: str, *_: object) -> NoReturn:
        raise SpecDecError(f"{self._place()} has the entity {name!r}, and none is expanded. Write its text out.")

    def _place(self) -> str:
        return f"{self.file}, line {self.parser.CurrentLineNumber},"


def _local(name: str) -> str:
    return name.rpartition(":")[2].lower()


def _xml_text(file: Path) -> Iterator[str]:
    """Decoded here, not by the parser, since an editor that changes the encoding leaves the declaration as it was."""
    with open_binary(file) as stream:
        chunks = iter(lambda: read_chunk(stream, str(file)), b"")
        head = next(chunks, b"")
        declared = re.match(rb"\s*<\?xml[^>]*?encoding\s*=\s*[\"']([\w.-]+)", head)
        # A declaration that can be read as ASCII is not in UTF-16, whatever it says.
        encoding = declared[1].decode() if declared and not declared[1].lower().startswith(b"utf") else "utf-8"
        try:
            b"<".decode(encoding, "ignore")
            codecs.getincrementaldecoder(encoding)
        except (LookupError, UnicodeError) as error:
            raise SpecDecError(f"{file} declares the unknown encoding {encoding!r}. Save it as UTF-8.") from error
        texts = decoded(chain([head], chunks), str(file), encoding)
        yield next(texts).lstrip("\ufeff \t\r\n")
        yield from texts
