"""WMT's SGML test sets, one file a side. They are not XML: a bare & or < in a segment is text."""

import html
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from specdec.data.formats.base import Split, TextExample
from specdec.data.formats.markup import unwrapped
from specdec.errors import SpecDecError

_TAG = re.compile(r"<(/?seg|doc|/?(?:src|ref|tst)set)(\s[^<>]*+)?>", re.I)
_ENTITY = re.compile(r"&(\w{2,8}|#\d{1,7}|#[xX][\da-fA-F]{1,6});")

Key = tuple[str, str, int]  # a segment's document, its id, and how many before it had the same two


class Sgml(Split):
    def examples(self) -> Iterator[TextExample]:
        (order, sources), (others, targets) = map(self._segments, self.files)
        for document, number, repeat in order + [key for key in others if key[:2] not in sources]:
            texts, references = sources[document, number], targets[document, number]
            if not texts or repeat >= len(references):
                having, lacking = self.files if texts else reversed(self.files)
                raise SpecDecError(
                    f"{lacking} lacks segment {number!r} of the document {document!r}, which {having} has. "
                    "Use the two files of one test set."
                )
            # A file of references gives each document again for every further translator.
            yield texts[repeat], references[repeat :: len(texts)]

    def _segments(self, file: Path) -> tuple[list[Key], dict[tuple[str, str], list[str]]]:
        """The segments' order, and their texts by document and id."""
        text = "\n".join(self.lines(file))
        order: list[Key] = []
        segments: dict[tuple[str, str], list[str]] = defaultdict(list)
        document, opened, open_sets = "", None, 0
        for tag in _TAG.finditer(text):
            name = tag[1].lower()
            if (name == "/seg") != (opened is not None):
                line = text.count("\n", 0, (opened or tag).start()) + 1
                raise SpecDecError(f"{file}, line {line}, has a <seg> or a </seg> without the other. Mend it.")
            if opened is not None:
                key = document, _attribute(opened, "id")
                inner = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text[opened.end() : tag.start()])
                order.append((*key, len(segments[key])))
                segments[key].append(unwrapped(inner, file))
            elif name == "doc":
                document = _attribute(tag, "docid")
            elif name != "seg":
                open_sets += -1 if name.startswith("/") else 1
            opened = tag if name == "seg" else None
        if opened or open_sets > 0 or not segments:
            raise SpecDecError(f"{file} is cut off, or has no <seg> elements as in WMT's SGML. Copy it again.")
        return order, segments


def _attribute(tag: re.Match[str], name: str) -> str:
    found = re.search(rf"""\s{name}\s*=\s*("[^"]*"|'[^']*'|\S+)""", tag[2] or "", re.I)
    return found[1].strip("\"' ") if found else ""
