"""An evaluation's figures, as `report.json` holds them and as the table shows them."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from specdec.decoding.row import Row
from specdec.evaluation.timing import Timed

FORMAT_VERSION = 1
_SCORES = {"bleu": "BLEU", "rouge1": "R-1", "rouge2": "R-2", "rougeL": "R-L", "rougeLsum": "R-Lsum"}


def figures(timed: Timed[Row], greedy: list[Row]) -> dict[str, float]:
    rows = timed.outputs
    tokens, rounds = sum(len(row.tokens) for row in rows), sum(row.rounds for row in rows)
    return {
        "ms_per_example": 1000 * timed.seconds / len(rows),
        "tokens_per_round": tokens / rounds,
        "same_as_greedy": sum(row.tokens == other.tokens for row, other in zip(rows, greedy, strict=True)) / len(rows),
        "tokens": tokens,
        "rounds": rounds,
        "drafted": sum(row.drafted for row in rows),
        "accepted": sum(row.accepted for row in rows),
    }


def print_report(report: dict[str, Any]) -> None:
    systems, options = report["systems"], report["settings"]["evaluation"]
    titles = {
        "beam": f"beam {options['num_beams']}",
        "specdec": "SpecDec strict",
        "specdec_relaxed": f"SpecDec relaxed β={options['beta']} τ={options['tau']:g}",
        "drafter_only": "drafter only",
    }
    baselines = [name for name in ("greedy", "beam") if name in systems]
    scores = [name for name in _SCORES if any(name in system for system in systems.values())]
    header = ["system", "ms an\nexample", *(f"speed-up\nvs {name}" for name in baselines)]
    header += ["tokens\na round", "same as\ngreedy", *(_SCORES[name] for name in scores)]
    rows = (
        [
            titles.get(name, name),
            f"{system['ms_per_example']:,.1f}",
            *(f"{systems[baseline]['ms_per_example'] / system['ms_per_example']:.2f}×" for baseline in baselines),
            f"{system['tokens_per_round']:.2f}",
            f"{system['same_as_greedy']:.0%}" if system["same_as_greedy"] == 1 else f"{system['same_as_greedy']:.1%}",
            *(f"{system[score]:.2f}" for score in scores),
        ]
        for name, system in systems.items()
    )
    print_table(header, rows)
    print(f"{report['examples']:,} examples; {describe(report['hardware'])}")
    if report["signature"]:
        print(report["signature"])


def describe(hardware: dict[str, Any]) -> str:
    if hardware["device"] != "cpu":
        return hardware["device"]
    return "{processor} ({instructions}), {threads} threads, {kernels} kernels".format(**hardware)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Cells are text, never markup, and are never cut to fit a narrow terminal."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(header):
        table.add_column(Text(title), justify="right" if index else "left")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=200).print(table)
