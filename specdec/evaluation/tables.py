"""A table of results: in the terminal, as Markdown and as CSV. Its cells are text in all three."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from specdec.storage.files import write_text

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is no emphasis
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.,]*%?$)")  # how a spreadsheet knows one


@dataclass(frozen=True)
class Table:
    header: Sequence[str]  # a line break in a title is for the terminal alone
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    @property
    def titles(self) -> list[str]:
        return [re.sub(r"(?<=[./-])\n", "", title).replace("\n", " ") for title in self.header]

    def print(self) -> None:
        print_table(self.header, self.rows)
        for note in self.notes:
            print(note)

    def markdown(self) -> str:
        def line(cells: Iterable[str]) -> str:
            return f"| {' | '.join(cells)} |\n"

        rule = line("---:" if index else "---" for index in range(len(self.header)))
        head, *body = (line(map(_escaped, cells)) for cells in (self.titles, *self.rows))
        return "".join([head, rule, *body, *(f"\n{_escaped(note)}\n" for note in self.notes)])

    def csv(self) -> str:
        text = io.StringIO()
        cells = ([f"'{cell}" if _FORMULA.match(cell) else cell for cell in row] for row in (self.titles, *self.rows))
        csv.writer(text, lineterminator="\n").writerows(cells)
        return text.getvalue()

    def publish(self, stem: Path) -> None:
        """Write `<stem>.md` and `<stem>.csv`, and print."""
        write_text(stem.with_suffix(".md"), self.markdown())
        write_text(stem.with_suffix(".csv"), self.csv())
        self.print()


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.splitlines()))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Cells are text, never markup, and are never cut to fit a narrow terminal."""
    table = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(header):
        table.add_column(Text(title), justify="right" if index else "left")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=10_000).print(table)
