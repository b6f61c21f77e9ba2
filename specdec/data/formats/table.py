"""TSV and CSV. The header, a key or the file's name says which column is which."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import islice, product

from specdec.data.formats.base import Split, TextExample, lacking, positions
from specdec.data.formats.lines import MAX_LINE_LENGTH, clean
from specdec.data.formats.records import NEST
from specdec.errors import SpecDecError

log = logging.getLogger(__name__)

HEAD = 50  # lines in which to find the header
_USUAL_NAMES = [["source", "target"], ["src", "tgt"], ["src", "trg"]]
SENTENCE = re.compile(r"\S+ .*[.!?]\W?|.*[。！？]|(\S+ ){5}.+", re.S)  # a column's name is not one
_FORMULA = re.compile(r"[\t\r\n]|\s*([=@＝＠]|[-+－＋](?![\d.,]*%?$))")  # how a spreadsheet knows one
_RULE = re.compile(r"[:-]*---[:-]*")  # under the header of a table in Markdown
_QUOTES = {  # how they stand in a line of TSV
    "opening": r'(^|\t)"',
    "doubled": r'(^|\t)"[^"\t]*""',
    "needless": r'(^|\t)"[^",;\t]+"(\t|$)',
    "stray": r'[^"\t]" *[^"\t ]',
}

Row = tuple[int, list[str]]  # the number of its first line, and its cells


class Table(Split):
    def examples(self) -> Iterator[TextExample]:
        [file] = self.files
        wanted, head = self.reading.columns or list(self.sides), list(islice(self.lines(file), HEAD))
        heads = self.heads(head)
        if len(head) < HEAD and not all(heads.values()):
            return
        separator, start, columns = self._by_header(heads, wanted) or self._by_number(heads, wanted)
        quoted = self.is_quoted(separator, start, head)
        first: list[str] = []
        for number, cells in self._rows(self.lines(file), separator, quoted):
            first = first if first and number != start else cells
            if number <= start or (start and cells == first):  # files that were joined repeat their header
                continue
            if number == start + 1 and _RULE.fullmatch("".join(cells)):
                continue
            place = f"{file}, line {number},"
            if start and {first[at].lower() for at in columns} <= set(map(str.lower, cells)):
                raise SpecDecError(f"{place} is a second header, which differs from line {start}. Make them one.")
            self.check_width(cells, len(first), max(columns), separator, place)
            yield clean(cells[columns[0]], place), [clean(cells[columns[1]], place)]

    def heads(self, head: list[str]) -> dict[str, list[Row]]:
        """The rows of the first lines, under each separator that the table may have."""
        quoted = self.reading.quoted
        return {
            separator: list(self._rows(head, separator, separator != "\t" if quoted is None else quoted, strict=False))
            for separator in self.reading.separator or "\t;|,"
        }

    def is_quoted(self, separator: str, start: int, head: list[str]) -> bool:
        """`start` is the header's line, or 0."""
        if self.reading.quoted is not None:
            return self.reading.quoted
        return separator != "\t" or (start > 0 and head[start - 1].endswith('"')) or self._tsv_is_quoted(start)

    def check_width(self, cells: list[str], width: int, column: int, separator: str, place: str) -> None:
        """`column` is the last that is read."""
        fits = len(cells) == width or (self.reading.ragged and not any(cells[width:]))
        if not fits or len(cells) <= column:
            raise SpecDecError(
                f"{place} has {len(cells)} of {width} cells. Fill in a missing one, quote any that holds "
                f"{separator!r}, or remove a note. If rows differ only in empty last cells, set data.ragged=true."
            )

    def _by_header(self, heads: dict[str, list[Row]], wanted: list[str]) -> tuple[str, int, list[int]] | None:
        """The separator, the header's line and the two sides' columns. Rows above the header are titles."""
        choices = [[f"{NEST}.{side}" for side in self.sides], list(self.sides), *_USUAL_NAMES]
        named = self.reading.columns and not _numbers(wanted)
        for names, (separator, rows) in product([wanted] if named else choices, heads.items()):
            found = [positions(names, cells, f"{self.files[0]}, line {number},") for number, cells in rows]
            in_every_row = rows[1:] and all(found[1:])  # then they are tags of the languages, and no header
            if in_every_row or _numbers(names) or not any(found):
                continue
            above, columns = next((above, columns) for above, columns in enumerate(found) if columns)
            place = f"{self.files[0]}, line {rows[above][0]},"
            if names in _USUAL_NAMES and not named and self._in_doubt(rows[above:], columns):
                remedy = "Set data.columns=[SOURCE,TARGET] to the two that hold the text."
                raise lacking(place, "columns", self.sides, rows[above][1], remedy)
            if _numbers(wanted) not in (None, columns):
                raise SpecDecError(f"{place} is a header. Give two of its names in data.columns, not numbers.")
            if any(_is_example(title) for _, title in rows[:above]):
                raise SpecDecError(f"{place} is a header with examples above it. Move it to the top.")
            if above:
                log.warning("%s is the header, and the %d rows above it are not read", place, above)
            return separator, rows[above][0], columns
        return None

    def _in_doubt(self, rows: list[Row], columns: list[int]) -> bool:
        """Whether `source` and `target` may be an origin or tags: a side has another column, or they hold the sides."""
        others = {cell.lower() for at, cell in enumerate(rows[0][1]) if at not in columns}
        first = {cell.lower() for _, cells in rows[1:2] for at, cell in enumerate(cells) if at in columns}
        sides = set(map(str.lower, self.sides))
        return bool(sides & others) or sides == first

    def _by_number(self, heads: dict[str, list[Row]], wanted: list[str]) -> tuple[str, int, list[int]]:
        """The same for a table with no header, whose separator is the one that every row has."""
        [file], columns = self.files, _numbers(wanted)
        usable = [key for key, rows in heads.items() if rows and all(cells[1:] for _, cells in rows[:-1] or rows)]
        separator = self.reading.separator or ("\t" if "\t" in usable else "".join(usable))
        if not heads.get(separator):
            raise SpecDecError(
                f"{file} has no header with {' and '.join(wanted)}, and no one separator in every row. "
                "Remove any title, and set data.columns to two names or numbers, and data.separator."
            )
        first = heads[separator][0][1]
        for order, sides in (([0, 1], self.sides), ([1, 0], self.sides[::-1])):
            named = re.search(r"(?<![a-z]){}[-_]{}(?![a-z])".format(*map(re.escape, sides)), file.name, re.I)
            if named and not (columns or self.reading.columns or any(first[2:])) and _is_example(first):
                columns = order
        if not columns or not all(0 <= column < len(first) for column in columns):
            remedy = (
                "Set data.columns=[SOURCE,TARGET], or data.source and data.target, to two of these if they are a "
                "header, or to the columns' numbers, as in data.columns=[1,2], if they are an example."
            )
            raise lacking(str(file), "columns", wanted, first, remedy)
        log.info("%s is read with no header: its first source is %.60r", file, first[columns[0]])
        return separator, 0, columns

    def _tsv_is_quoted(self, start: int) -> bool:
        """A spreadsheet quotes every row or just the cells that need it, and doubles the quotes in a cell."""
        signs: set[str] = set()
        for line in filter(str.strip, islice(self.lines(self.files[0]), start, None)):
            signs |= {name for name, sign in _QUOTES.items() if re.search(sign, line)} if '"' in line else {"none"}
        text = "stray" in signs or {"needless", "none"} <= signs
        if "opening" in signs and text == ("doubled" in signs):
            raise SpecDecError(
                f"{self.files[0]} has cells that begin with a quote. Set data.quoted=true if a spreadsheet put "
                "quotes around cells, or data.quoted=false if they are part of the text."
            )
        return "doubled" in signs

    def _rows(self, lines: Iterable[str], separator: str, quoted: bool, strict: bool = True) -> Iterator[Row]:
        return (row for row in self.all_rows(lines, separator, quoted, strict) if any(row[1]))

    def all_rows(self, lines: Iterable[str], separator: str, quoted: bool, strict: bool = True) -> Iterator[Row]:
        """Blank rows too. A zero byte stands in for a carriage return, at which `csv` would end a row."""
        csv.field_size_limit(max(csv.field_size_limit(), HEAD * (MAX_LINE_LENGTH + 1)))
        reader = csv.reader(
            (line.replace("\r", "\0").rstrip(" ") + "\n" for line in lines),
            delimiter=separator,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=separator != "\t",
            strict=strict,
        )
        number = 1
        try:
            for row in reader:
                cells = [cell.replace("\0", "\r").strip() for cell in row]
                hint = number == 1 and re.fullmatch("sep=.?", "".join(cells))  # for Excel
                yield number, [] if hint else cells
                number = reader.line_num + 1
        except csv.Error as error:
            raise SpecDecError(
                f"{self.files[0]}, line {number}, has a quoted cell that does not end rightly ({error}). "
                'Write a quote in one as "", or set data.quoted=false if quotes are part of the text.'
            ) from error


def as_text(cell: str) -> str:
    """A cell that no spreadsheet takes for a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _numbers(names: list[str]) -> list[int] | None:
    return [int(name) - 1 for name in names] if all(map(str.isdecimal, names)) else None


def _is_example(cells: list[str]) -> bool:
    return sum(bool(SENTENCE.fullmatch(cell)) for cell in cells) > 1
