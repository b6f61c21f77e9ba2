"""The paper's analyses of decoding. Each measures on a bench, and gives a table, a plot and the figures behind them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from specdec.evaluation.bench import BASELINES, Bench, Figures
from specdec.evaluation.memory import peak_bytes, weight_bytes
from specdec.evaluation.plots import Panel, Point
from specdec.evaluation.report import COLUMNS, figures_table, footnotes
from specdec.evaluation.systems import drafter_network
from specdec.evaluation.tables import Table

_MIB = 1 << 20


class Finding(NamedTuple):
    table: Table
    panels: list[Panel]
    figures: Any


@dataclass(frozen=True)
class Study:
    bench: Bench
    settings: Mapping[str, dict[str, Any]]  # of each system, by its name in an evaluation
    titles: Mapping[str, str]
    betas: Sequence[int]
    taus: Sequence[float]
    batch_sizes: Sequence[int]

    def tradeoff(self) -> Finding:
        """Speed against quality, over β and τ."""
        bench, quality = self.bench, self.bench.quality
        fixed = {name: self.settings[name] for name in (*BASELINES, "specdec")}
        grid = {(beta, tau): f"β={beta} τ={tau:g}" for beta in self.betas for tau in self.taus}
        relaxed = {name: self.settings["specdec"] | {"beta": beta, "tau": tau} for (beta, tau), name in grid.items()}
        figures = bench.figures(bench.run({name: bench.system(own) for name, own in (fixed | relaxed).items()}))

        def point(name: str, label: str = "") -> Point:
            return Point(figures[name]["speed_up_vs_beam"], figures[name][quality], label)

        series = {self.titles[name]: [point(name)] for name in fixed}
        series |= {f"β={beta}": [point(grid[beta, tau], f"τ={tau:g}") for tau in self.taus] for beta in self.betas}
        columns = ["ms_per_example", "speed_up_vs_greedy", "speed_up_vs_beam", "tokens_per_round", "same_as_greedy"]
        panel = Panel(f"speed-up over {self.titles['beam']}", _axis(quality), series)
        return Finding(self._table(figures, [*columns, quality]), [panel], figures)

    def batching(self) -> Finding:
        """Latency against throughput. A request is one batch, and is answered when its last row is."""
        names = [name for name in self.settings if name != "drafter_only"]
        figures, rows = [], []
        series: dict[str, list[Point]] = {self.titles[name]: [] for name in names}
        for size in self.batch_sizes:
            count = len(self.bench.sources) // size * size  # a batch that is not full would pass for a quick one
            bench = replace(self.bench, sources=self.bench.sources[:count])
            systems = {name: bench.system(self.settings[name] | {"batch_size": size}) for name in names}
            outcomes = bench.run(systems, turn=size)
            rates = {name: count / sum(outcome.seconds) for name, outcome in outcomes.items()}
            for name, rate in rates.items():
                latency, speed_up = 1000 * size / rate, rate / rates["greedy"]
                measured = {"examples": count, "ms_per_batch": latency, "examples_per_second": rate}
                figures.append({"system": name, "batch_size": size, **measured})
                rows.append([self.titles[name], str(size), f"{latency:,.1f}", f"{rate:,.1f}", f"{speed_up:.2f}×"])
                series[self.titles[name]].append(Point(latency, rate, str(size)))
        header = ["system", "batch", "ms a\nbatch", "examples\na second", "speed-up\nvs greedy"]
        panel = Panel("latency: ms a batch (points are batch sizes)", "throughput: examples a second", series)
        return Finding(Table(header, rows, footnotes(self.bench.record() | {"signature": None})), [panel], figures)

    def memory(self) -> Finding:
        """What the drafter adds to greedy decoding: its weights, and more working memory."""
        bench, engine = self.bench, self.bench.decoder.engine
        drafter = drafter_network(engine)
        weights = {
            "verifier": weight_bytes(engine.verifier),
            "drafter": 0 if drafter is None else weight_bytes(drafter),
        }
        # Left to follow measured costs, the block size and so the memory would differ from run to run.
        assert engine.drafter is not None
        asked = self.settings["specdec"].get("block_size", "auto")
        block = engine.drafter.block_size if asked == "auto" else asked
        given = {name: self.settings[name] for name in BASELINES}
        given["specdec"] = self.settings["specdec"] | {"block_size": block}

        figures: list[Figures] = []
        for size in self.batch_sizes:
            systems = {name: bench.system(own | {"batch_size": size}) for name, own in given.items()}
            peaks = {
                name: peak_bytes(partial(system, bench.sources[:size]), engine.verifier.device) / _MIB
                for name, system in systems.items()
            }
            extra = weights["drafter"] / _MIB + peaks["specdec"] - peaks["greedy"]
            figures.append({"batch_size": size, "working_mib": peaks, "extra_mib": extra})

        header = ["batch", *(f"{self.titles[name]}\nworking MiB" for name in given), "SpecDec's\nextra MiB"]
        rows = [
            [str(at["batch_size"]), *(f"{mib:,.1f}" for mib in (*at["working_mib"].values(), at["extra_mib"]))]
            for at in figures
        ]
        notes = [
            f"Weights: verifier {weights['verifier'] / _MIB:,.1f} MiB, drafter {weights['drafter'] / _MIB:,.1f} MiB.",
            f"Extra is the drafter's weights, and the working memory beyond greedy's, at block size {block}.",
        ]
        working = {self.titles[n]: [Point(at["batch_size"], at["working_mib"][n]) for at in figures] for n in given}
        added = {
            "in all": [Point(at["batch_size"], at["extra_mib"]) for at in figures],
            "the drafter's weights": [Point(size, weights["drafter"] / _MIB) for size in self.batch_sizes],
        }
        panels = [Panel("batch size", "SpecDec's extra MiB", added), Panel("batch size", "working MiB", working)]
        return Finding(Table(header, rows, notes), panels, {"weight_bytes": weights, "batches": figures})

    def agreement(self) -> Finding:
        """How close each system stays to the verifier's own greedy output."""
        bench = self.bench
        systems = {name: bench.system(own, verify=name != "drafter_only") for name, own in self.settings.items()}
        figures = bench.figures(bench.run(systems))
        others = {self.titles[name]: own for name, own in figures.items() if name != "greedy"}
        panels = [
            Panel("", title, {"": [Point(name, scale * own[key]) for name, own in others.items()]})
            for key, title, scale in (
                ("bleu_vs_greedy", "BLEU against greedy's output", 1),
                ("same_as_greedy", "% of outputs the same as greedy's", 100),
            )
        ]
        return Finding(self._table(figures, ["same_as_greedy", "bleu_vs_greedy", bench.quality]), panels, figures)

    def _table(self, figures: Mapping[str, Figures], columns: Sequence[str]) -> Table:
        titled = {self.titles.get(name, name): own for name, own in figures.items()}
        return figures_table(titled, columns, footnotes(self.bench.record()))


ANALYSES = {
    "tradeoff": Study.tradeoff,
    "batching": Study.batching,
    "memory": Study.memory,
    "agreement": Study.agreement,
}


def _axis(figure: str) -> str:
    return COLUMNS[figure][0].replace("\n", " ")
