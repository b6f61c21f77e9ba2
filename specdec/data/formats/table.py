"""TSV and CSV, with or without a header."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from specdec.data.formats.base import Split, TextPair
from specdec.data.formats.lines import MAX_LINE_LENGTH, read_lines
from specdec.errors import SpecDecError

log = logging.getLogger(__name__)

_SEPARATORS = "\t;|,"  # the rarer in prose, the earlier: that settles a tie
_HEAD = 50  # lines in which to find the header and the separator
_LINES_A_CELL = 10_000  # at most, in a TSV file
_USUAL_NAMES = (("source", "target"), ("src", "tgt"), ("src", "trg"))
_LIKE_A_NAME = re.compile(r"[\w()-]{1,20}( [\w()-]{1,20})?")
_QUOTED_CELL = re.compile(r'(?<![^\t])"(?:[^"]|"")*+"(?![^\t])')

Row = tuple[int, list[str]]  # the number of its first line, and its cells


class Table(Split):
    def pairs(self) -> Iterator[TextPair]:
        [file] = self.files
        head = list(islice(read_lines(file), _HEAD))
        if not any(line.strip() for line in head) and len(head) < _HEAD:
            return
        quoted = dict.fromkeys(_SEPARATORS, True)
        quoted["\t"] = any("\t" in line for line in head) and _quotes_are_syntax(read_lines(file))
        readings = {separator: _first_rows(head, separator, quoted[separator]) for separator in _SEPARATORS}
        separator, (start, header), columns, width = self._by_header(readings) or self._by_position(readings)
        for number, cells in _rows(read_lines(file), separator, quoted[separator], str(file)):
            if number <= start or cells == header:  # files that were joined repeat their header
                continue
            if len(cells) <= max(columns) or any(cells[width:]):
                raise SpecDecError(
                    f"{file}, line {number}, has {len(cells)} column{'s' * (len(cells) > 1)} and the table has "
                    f"{width}. Remove it if it is a title or a note, and quote any cell that holds {separator!r}."
                )
            yield cells[columns[0]], cells[columns[1]]

    def _by_header(self, readings: dict[str, list[Row]]) -> tuple[str, Row, list[int], int] | None:
        """The separator, the header, the two sides' columns and the number of columns. Rows above it are titles."""
        if self._numbered():
            return None
        for table in (self, *(Table(self.files, names) for names in _USUAL_NAMES)):
            for separator, rows in readings.items():
                for above, (number, cells) in enumerate(rows):
                    if columns := table.positions(cells, f"{self.files[0]}, line {number},"):
                        if above:
                            log.info(
                                "%s: the header is line %d, and what is above it is not read", self.files[0], number
                            )
                        return separator, (number, cells), columns, len(cells)
        return None

    def _by_position(self, readings: dict[str, list[Row]]) -> tuple[str, Row, list[int], int]:
        """The same for a table with no header, whose separator is the one that gives the most rows of one width."""
        [file] = self.files
        shapes = Counter(
            (separator, _width(cells)) for separator, rows in readings.items() for _, cells in rows if len(cells) > 1
        )
        if not shapes:
            raise SpecDecError(f"{file} has one column. Separate the two sides by a tab, comma, semicolon or bar.")
        [((separator, width), _)] = shapes.most_common(1)
        if self._numbered():
            columns = [int(side) - 1 for side in self.sides]
            if not all(0 <= column < width for column in columns):
                raise SpecDecError(f"{file} has {width} columns. Set data.source and data.target to 1 to {width}.")
            return separator, (0, []), columns, width
        first = next(cells[:width] for _, cells in readings[separator] if _width(cells) == width)
        if width > 2 or not all(first) or all(_LIKE_A_NAME.fullmatch(cell) for cell in first):
            raise SpecDecError(
                f"{self.lacking(str(file), 'columns', first)} If that row is a title, remove it. "
                "If it is an example, set them to column numbers, from 1."
            )
        source, target = map(re.escape, self.sides)
        columns = [1, 0] if re.search(rf"(?<![a-z]){target}[-_]{source}(?![a-z])", file.name, re.I) else [0, 1]
        log.info("%s has no header: reading column %d as %s", file, columns[0] + 1, self.sides[0])
        return separator, (0, []), columns, width

    def _numbered(self) -> bool:
        return all(side.isdecimal() for side in self.sides)


def _width(cells: list[str]) -> int:
    """The number of columns, but for the empty ones that spreadsheets add on the right."""
    return max(2, *(number for number, cell in enumerate(cells, 1) if cell))


def _first_rows(head: list[str], separator: str, quoted: bool) -> list[Row]:
    rows: list[Row] = []
    with suppress(SpecDecError):  # the separator may be the wrong one, and `head` may end inside a cell
        rows.extend(_rows(head, separator, quoted, ""))
    return rows


def _rows(lines: Iterable[str], separator: str, quoted: bool, name: str) -> Iterator[Row]:
    """The rows that are not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    # The csv module would end a row at a carriage return. A zero byte stands in for it: no line holds one.
    reader = csv.reader(
        (line.replace("\r", "\0").rstrip(" ") + "\n" for line in lines),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=separator != "\t",
        strict=True,
    )
    number = 1
    try:
        for row in reader:
            cells = [cell.replace("\0", "\r").strip() for cell in row]
            if any(cells) and not (number == 1 and re.fullmatch("sep=.?", "".join(cells))):  # a hint for Excel
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise SpecDecError(
            f'{name}, line {number}, has a quoted cell that does not end rightly ({error}). Write a quote in one as "".'
        ) from error


def _quotes_are_syntax(lines: Iterable[str]) -> bool:
    """Whether a TSV file quotes cells as spreadsheets do. In most corpora a quote is part of the sentence.

    A program quotes every row, or just the cells that need it, and leaves no quote outside a quoted cell.
    """
    every_row, needless = True, False
    parts: list[str] = []
    quotes = 0
    for line in lines:
        parts.append(line)
        quotes += line.count('"')
        if quotes % 2:  # a cell goes on in the next line
            if len(parts) > _LINES_A_CELL:
                return False
            continue
        row = "\n".join(parts)
        cells, rest = _QUOTED_CELL.findall(row), _QUOTED_CELL.sub("", row)
        if len(parts) > 1 and all(part.count("\t") == rest.count("\t") for part in parts):
            return False  # each line is a whole row: this is speech that runs over several sentences
        parts = []
        every_row &= bool(cells) or not row.strip()
        needless |= any(not re.search('[",\t\n]', cell[1:-1]) for cell in cells)
        if '"' in rest or (needless and not every_row):
            return False
    return not parts
