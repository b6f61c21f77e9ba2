"""An evaluation's figures, as tables show them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from specdec.evaluation.systems import title
from specdec.evaluation.tables import Table

FORMAT_VERSION = 1

COLUMNS = {  # each figure's title and format
    "ms_per_example": ("ms an\nexample", "{:,.1f}"),
    "ms_per_token": ("ms a\ntoken", "{:.2f}"),
    "speed_up_vs_greedy": ("speed-up\nvs greedy", "{:.2f}×"),
    "speed_up_vs_beam": ("speed-up\nvs beam", "{:.2f}×"),
    "tokens_per_round": ("tokens\na round", "{:.2f}"),
    "same_as_greedy": ("same as\ngreedy", "{:.1%}"),
    "bleu": ("BLEU", "{:.2f}"),
    "rouge1": ("R-1", "{:.2f}"),
    "rouge2": ("R-2", "{:.2f}"),
    "rougeL": ("R-L", "{:.2f}"),
    "rougeLsum": ("R-Lsum", "{:.2f}"),
    "p_value_vs_beam": ("p vs\nbeam", "{:.3f}"),
    "bleu_vs_greedy": ("BLEU vs\ngreedy", "{:.2f}"),
    "bleu_tokenised": ("tokenised\nBLEU", "{:.2f}"),
    "bleu_compound_split": ("compound-\nsplit BLEU", "{:.2f}"),
}
_PAPER_SCORES = ("p_value_vs_beam", "bleu_vs_greedy", "bleu_tokenised", "bleu_compound_split")
_EXPLANATIONS = {
    "p_value_vs_beam": "p vs beam: paired bootstrap of sacreBLEU against beam search, two-sided.",
    "bleu_compound_split": "Tokenised and compound-split BLEU are the paper's, and not comparable with sacreBLEU.",
}


def titles(report: Mapping[str, Any]) -> dict[str, str]:
    options = report["settings"]["evaluation"]
    return {name: title(name, options["num_beams"], options["beta"], options["tau"]) for name in report["systems"]}


def results(report: Mapping[str, Any], all_scores: bool) -> Table:
    columns = [name for name in COLUMNS if all_scores or name not in _PAPER_SCORES]
    if report["signature"]:  # the scores need the room
        columns.remove("ms_per_token")
    systems = {shown: report["systems"][name] for name, shown in titles(report).items()}
    return figures_table(systems, columns, footnotes(report))


def figures_table(systems: Mapping[str, Mapping[str, Any]], columns: Iterable[str], notes: Sequence[str]) -> Table:
    """A row for each system, under those `columns` that any of them has a figure for."""
    columns = [name for name in dict.fromkeys(columns) if any(name in figures for figures in systems.values())]
    rows = [[shown, *(_cell(name, figures.get(name)) for name in columns)] for shown, figures in systems.items()]
    explanations = [_EXPLANATIONS[name] for name in columns if name in _EXPLANATIONS]
    return Table(["system", *(COLUMNS[name][0] for name in columns)], rows, [*notes, *explanations])


def _cell(name: str, figure: float | None) -> str:
    if figure is None:
        return ""
    if name == "same_as_greedy":  # one example in thousands must not be rounded away
        return "100%" if figure == 1 else COLUMNS[name][1].format(min(figure, 0.999))
    return f"{figure:.2f}" if name == "ms_per_example" and figure < 10 else COLUMNS[name][1].format(figure)


def footnotes(record: Mapping[str, Any]) -> list[str]:
    ranks = f" on {record['ranks']} ranks" if record["ranks"] > 1 else ""
    return [
        f"{record['examples']:,} examples{ranks}; {describe(record['hardware'])}",
        *filter(None, [record["signature"]]),
    ]


def describe(hardware: dict[str, Any]) -> str:
    if hardware["device"] != "cpu":
        return hardware["device"]
    return "{processor} ({instructions}), {threads} threads, {kernels} kernels".format(**hardware)
