"""WMT's SGML test sets, one file a side. They are not XML: a bare & or < in a segment is text."""

import html
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from specdec.data.formats.base import Split, TextPair
from specdec.data.formats.lines import read_lines
from specdec.data.formats.markup import unwrapped
from specdec.errors import SpecDecError

_TAG = re.compile(r"<(/?)(seg|doc|srcset|refset|tstset)(\s[^<>]*+)?>", re.I)
_ENTITY = re.compile(r"&(\w{2,8}|#\d{1,7}|#[xX][\da-fA-F]{1,6});")

Key = tuple[str, str, int]  # a segment's document, its id, and how many before it had the same two


class Sgml(Split):
    def pairs(self) -> Iterator[TextPair]:
        source, target = map(_segments, self.files)
        # A file of references may give each document again for every further translator.
        for key in source | {key: "" for key in target if not key[2]}:
            if key not in source or key not in target:
                having, lacking = self.files if key in source else reversed(self.files)
                raise SpecDecError(
                    f"{lacking} lacks segment {key[1]!r} of the document {key[0]!r}, which {having} has. "
                    "Use the two files of one test set."
                )
            yield source[key], target[key]


def _segments(file: Path) -> dict[Key, str]:
    text = "\n".join(read_lines(file))
    segments: dict[Key, str] = {}
    seen: Counter[tuple[str, str]] = Counter()
    document, opened, open_sets = "", None, 0
    for tag in _TAG.finditer(text):
        closing, name = bool(tag[1]), tag[2].lower()
        if (closing and name == "seg") != (opened is not None):
            line = text.count("\n", 0, (opened or tag).start()) + 1
            raise SpecDecError(f"{file}, line {line}, has a <seg> or a </seg> without the other. Mend it.")
        if opened is not None:
            key = document, _attribute(opened, "id")
            inner = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text[opened.end() : tag.start()])
            segments[(*key, seen[key])] = unwrapped(inner, file)
            seen[key] += 1
            opened = None
        elif name == "seg":
            opened = tag
        elif name == "doc":
            document = _attribute(tag, "docid")
        else:
            open_sets += -1 if closing else 1
    if opened or open_sets > 0 or not segments:
        raise SpecDecError(f"{file} is cut off, or has no <seg> elements as in WMT's SGML. Copy it again.")
    return segments


def _attribute(tag: re.Match[str], name: str) -> str:
    found = re.search(rf"""\s{name}\s*=\s*("[^"]*"|'[^']*'|\S+)""", tag[3] or "", re.I)
    return found[1].strip("\"' ") if found else ""
