"""JSON Lines. The output is added to a record's own text, so no number, escape or key of it can change."""

from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedIOBase
from itertools import count

from specdec.data.formats.base import lacking, positions
from specdec.data.formats.lines import arriving_lines, composed
from specdec.data.formats.records import field_texts, json_record, unnested
from specdec.data.inputs.base import LINES_REMEDY, Entry, Input, Output, check_free, json_line, parted


@dataclass
class JsonRecords(Input):
    name: str
    encoding: str | None
    field: str  # that holds the source
    added: list[str]  # a name for each part of an output
    split: bool = False  # a source is a document, whose outer white space counts

    def entries(self, stream: BufferedIOBase) -> Iterator[list[Entry]]:
        numbers, names, at = count(1), None, 0
        for lines in arriving_lines(stream, self.name, self.encoding, exact=True):
            entries = []
            for (text, ending), number in zip(map(parted, lines), numbers, strict=False):
                source, place = None, f"{self.name}, line {number},"
                if text.strip():
                    record = unnested(json_record(text, place))
                    if names != list(record):
                        names, at = list(record), self._position(list(record), place)
                    source = composed("\n".join(field_texts(list(record.values())[at], self.field, place)))
                    source = source if self.split else source.strip()
                entries.append(Entry(number, source, text, ending or "\n"))
            yield entries

    def written(self, entry: Entry, output: Output) -> str:
        fields = json_line(dict(zip(self.added, output.values(), strict=True)))
        return f"{entry.kept.rstrip().removesuffix('}').rstrip()}, {fields.removeprefix('{')}"

    def _position(self, names: list[str], place: str) -> int:
        if not (found := positions([self.field], names, place)):
            raise lacking(place, "field", [self.field], names, f"Set data.source to the source's. {LINES_REMEDY}")
        check_free(self.added, names, place)
        return found[0]
