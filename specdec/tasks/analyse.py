"""`task=analyse`: the paper's analyses of decoding. Each leaves a table (Markdown, CSV), a plot and its figures."""

import logging

from specdec.cluster.launch import launch
from specdec.cluster.ranks import Ranks
from specdec.config import Config
from specdec.errors import SpecDecError, unknown
from specdec.evaluation.analyses import ANALYSES, Study
from specdec.evaluation.plots import save_plot
from specdec.evaluation.systems import SYSTEMS, title
from specdec.storage.records import write_record
from specdec.tasks import benches

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def run(config: Config) -> None:
    launch(config, _analyse)


def _analyse(config: Config, ranks: Ranks) -> None:
    options, evaluation, folder = config.analysis, config.evaluation, config.output_path
    if options.kind not in ("all", *ANALYSES):
        raise unknown("analysis", options.kind, ("all", *ANALYSES))
    kinds = list(ANALYSES) if options.kind == "all" else [options.kind]
    if ranks.size > 1 and "batching" in kinds:
        raise SpecDecError("The batching analysis measures one device. Run it on one rank, or set analysis.kind.")
    betas = benches.grid("analysis.betas", options.betas, least=2)
    taus = benches.grid("analysis.taus", options.taus, least=0)
    sizes = benches.grid("analysis.batch_sizes", options.batch_sizes, least=1)
    benches.require_drafter(config)
    settings = benches.systems(config, SYSTEMS)
    bench = benches.open_bench(config, ranks, evaluation.split, settings["greedy"])
    settings = benches.runnable(settings, bench)
    if {"batching", "memory"} & set(kinds):
        sizes = _filled(sizes, len(bench.sources))
    titles = {name: title(name, evaluation.num_beams, evaluation.beta, evaluation.tau) for name in settings}

    for kind in kinds:
        log.info("Analysing %s", kind)
        table, panels, figures = ANALYSES[kind](Study(bench, settings, titles, betas, taus, sizes))
        if ranks.first:
            record = {"figures": figures, "settings": benches.recorded_settings(config, "decoding", "analysis")}
            write_record(folder / f"{kind}.json", record | bench.record(), FORMAT_VERSION)
            save_plot(folder / f"{kind}.png", panels)
            if kind != kinds[0]:
                print()
            table.publish(folder / kind)
    log.info("The tables and plots are in %s", folder)


def _filled(sizes: list[int], examples: int) -> list[int]:
    if examples < sizes[0]:
        raise SpecDecError(f"{examples} examples fill none of analysis.batch_sizes. Lower those, or raise data.limit.")
    if examples < sizes[-1]:
        log.warning("There are %d examples, so larger batches are left out. data.limit sets their number.", examples)
    return [size for size in sizes if size <= examples]
