import csv
import html
import re

from markdown_it import MarkdownIt

from specdec.evaluation.plots import Panel, Point, save_plot
from specdec.evaluation.report import figures_table
from specdec.evaluation.tables import Table

AWKWARD = ["a|b", "<b>x</b>", "[red]x[/red]", "*x* _y_ `z`", "a\\", "&amp;", "$\\oops$", "[x](y)", "snake_case"]


def test_cells_are_text_in_the_terminal_and_in_markdown(capsys, tmp_path):
    Table(["decoding.\nbeta", "ms an\nexample"], [[text, "1"] for text in AWKWARD]).publish(tmp_path / "table")
    stdout = capsys.readouterr().out
    assert all(text in stdout for text in AWKWARD)
    page = MarkdownIt("js-default", {"html": True}).render((tmp_path / "table.md").read_text())
    cells = [html.unescape(cell) for cell in re.findall(r"<t[dh](?: style=[^>]*)?>([^<]*)</t[dh]>", page)]
    assert cells[:2] == ["decoding.beta", "ms an example"] and cells[2::2] == AWKWARD


def test_a_spreadsheet_takes_no_cell_for_a_formula():
    text = Table(["name"], [["=1+1"], ["-1.5"], ["@x"], ["-x"], ["a,b"]]).csv()
    assert [cell for [cell] in csv.reader(text.splitlines())] == ["name", "'=1+1", "-1.5", "'@x", "'-x", "a,b"]


def test_nearly_all_is_never_rounded_to_all():
    systems = {"a": {"same_as_greedy": 1.0}, "b": {"same_as_greedy": 0.9997}}
    assert figures_table(systems, ["same_as_greedy", "bleu"], []).rows == [["a", "100%"], ["b", "99.9%"]]


def test_labels_of_a_plot_are_not_read_as_mathematics(tmp_path):
    bars = Panel("$\\oops$", "y", {"$\\oops$": [Point(text, 1.0) for text in AWKWARD]})
    lines = Panel("x", "y", {"": [Point(1.0, 1.0, "$\\oops$"), Point(1000.123, 2.0)]})
    save_plot(tmp_path / "plot.png", [bars, lines])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
