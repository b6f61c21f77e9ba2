"""CSV and TSV. Cells are added to a row's own text, so that its other cells stay as they were written."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedIOBase
from itertools import islice, product
from pathlib import Path
from typing import Any

from specdec.data.formats.base import Reading, lacking, positions
from specdec.data.formats.lines import BOM, clean, one_line, open_binary, read_lines, tidied
from specdec.data.formats.records import NEST
from specdec.data.formats.table import HEAD, SENTENCE, Row, Table, as_text
from specdec.data.inputs.base import LINES_REMEDY, Entry, Input, Output, check_free, json_line, parted
from specdec.data.prepared import chunks
from specdec.errors import SpecDecError

log = logging.getLogger(__name__)

_GROUP = 4096  # rows
_OPENING = re.compile(r'(^|\t)"')  # a cell of TSV that begins with a quote


class Rows(Input):
    """`column` is the name or the number of the sources' column. `usual` is the separator that the format implies."""

    def __init__(self, file: Path, reading: Reading, usual: str, column: str, added: list[str]) -> None:
        self.file, self.added, self.table = file, added, Table([file], (column, added[0]), reading=reading)
        head = list(islice(self.table.lines(file), HEAD))
        heads = dict(sorted(self.table.heads(head).items(), key=lambda item: item[0] != usual))
        # `start` is the header's line, or 0.
        self.separator, self.start, self.column = self._by_header(heads, column) or self._by_number(heads, column)
        self.quoted = self.table.is_quoted(self.separator, self.start, head)
        self._needs_quotes = f'["\r\n{re.escape(self.separator)}]' if self.quoted else None
        if not (self.quoted or reading.quoted is False or any(map(_OPENING.search, self.table.lines(file)))):
            self.quoted, self._needs_quotes = True, '^"|[\r\n\t]'  # it reads alike either way, so quote sparingly
        rows = self.table.all_rows(head, self.separator, self.quoted, strict=False)
        self.first = next((cells for number, cells in rows if number >= self.start and any(cells)), [])
        self.header = self.first if self.start else None
        check_free(added, (name.removeprefix(f"{NEST}.") for name in self.header or ()), str(file))
        with open_binary(file) as stream:  # without the mark, Excel takes UTF-8 for the system's older encoding
            self.mark = BOM if reading.encoding or json.detect_encoding(stream.read(4)) != "utf-8" else ""

    def entries(self, stream: BufferedIOBase) -> Iterator[list[Entry]]:
        """From the file itself, which has been read for its header already."""
        return chunks(self._entries(), _GROUP)

    def written(self, entry: Entry, output: Output) -> str:
        return self.separator.join([entry.kept, *map(self._cell, output.values())])

    def whole(self, partial: Path) -> tuple[int, int]:
        """A quoted cell may span lines, and a kill may fall between them."""
        rows = lines = 0
        with partial.open("rb") as file, suppress(SpecDecError):
            whole_lines = (line.decode(errors="replace") for line in file if line.endswith(b"\n"))
            for (number, _), own in self._rows(whole_lines):
                rows, lines = rows + 1, number + len(own) - 1
        return rows, lines

    def _entries(self) -> Iterator[Entry]:
        usual = "\n"
        for (number, cells), lines in self._rows(read_lines(self.file, self.table.reading.encoding, exact=True)):
            text, ending = parted("".join(lines))
            usual, source, place = ending if "\n" in ending else usual, None, f"{self.file}, line {number},"
            if self.quoted and text.rstrip(" ").endswith('"'):
                text = text.rstrip(" ")  # only a separator may follow a closing quote
            if cells == self.header:  # files that were joined repeat it
                text = self.separator.join([text, *map(self._cell, self.added)])
            elif number > self.start and any(cells):
                if self.header and sorted(map(str.lower, cells)) == sorted(map(str.lower, self.header)):
                    raise SpecDecError(f"{place} is a second header, which differs from the first. Make them one.")
                self.table.check_width(cells, len(self.first), self.column, self.separator, place)
                source, lacked = clean(cells[self.column], place), len(self.first) - len(cells)
                text = text + self.separator * lacked if lacked >= 0 else text.rsplit(self.separator, -lacked)[0]
            yield Entry(number, source, self.mark + text if number == 1 else text, usual)

    def _rows(self, lines: Iterator[str]) -> Iterator[tuple[Row, list[str]]]:
        """Each row, with the lines that it was made of."""
        taken: list[str] = []

        def noted(line: str) -> str:
            taken.append(line)
            return tidied(line)

        for row in self.table.all_rows(map(noted, lines), self.separator, self.quoted):
            yield row, taken.copy()
            taken.clear()

    def _cell(self, value: Any) -> str:
        if not isinstance(value, str):
            text = json_line(value)
        elif self.quoted:
            text = as_text(value)
        else:  # a spreadsheet would still take off the quotes around a formula
            text = one_line(value).replace(self.separator, " ")
            text = f"'{text}" if as_text(bare := text.lstrip('"')) != bare else text
        needs_quotes = self._needs_quotes and re.search(self._needs_quotes, text)
        return '"' + text.replace('"', '""') + '"' if needs_quotes else text

    def _by_header(self, heads: dict[str, list[Row]], column: str) -> tuple[str, int, int] | None:
        """The separator, the header's line and the sources' place. Titles above it have fewer cells."""
        for name, (separator, rows) in product(
            [] if column.isdecimal() else [f"{NEST}.{column}", column], heads.items()
        ):
            fullest = 0
            for number, cells in rows:
                filled = sum(map(bool, cells))
                found = positions([name], cells, f"{self.file}, line {number},") if filled > fullest else None
                if found and not _is_tag(cells, found[0], rows):
                    return separator, number, found[0]
                fullest = max(fullest, filled)
        return None

    def _by_number(self, heads: dict[str, list[Row]], column: str) -> tuple[str, int, int]:
        """The separator is the first that every row has."""
        fitting = (key for key, rows in heads.items() if rows and all(cells[1:] for _, cells in rows[:-1] or rows))
        separator = next(fitting, next(iter(heads)))
        first = heads[separator][0][1] if heads[separator] else []
        if not (column.isdecimal() and 1 <= int(column) <= len(first)):
            remedy = f"Set data.source to the sources' column: its name or, with no header, its number. {LINES_REMEDY}"
            raise lacking(str(self.file), "column", [column], first, remedy)
        log.info("%s is read with no header: its first source is %.60r", self.file, first[int(column) - 1])
        return separator, 0, int(column) - 1


def _is_tag(cells: list[str], at: int, rows: list[Row]) -> bool:
    """Whether a cell such as `en` only gives the language of a sentence beside it, as it does in other rows."""
    again = any(other != cells and other[at : at + 1] == [cells[at]] for _, other in rows)
    return again and any(map(SENTENCE.fullmatch, cells))
