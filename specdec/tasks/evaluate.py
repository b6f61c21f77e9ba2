"""`task=evaluate`: time and score greedy, beam search and SpecDec on the same examples."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specdec.cluster.launch import launch
from specdec.cluster.ranks import Ranks
from specdec.config import Config
from specdec.data.formats.lines import one_line
from specdec.errors import SpecDecError
from specdec.evaluation.bench import Bench, Figures, Outcome
from specdec.evaluation.page import Shown, render
from specdec.evaluation.phases import time_shares
from specdec.evaluation.report import FORMAT_VERSION, results
from specdec.evaluation.rounds import acceptance_by_position, round_sizes, time_by_length
from specdec.evaluation.scores import moses_tokenised, p_values, paper_bleu
from specdec.evaluation.systems import SYSTEMS, System
from specdec.evaluation.trace import trace
from specdec.storage.files import write_text
from specdec.storage.records import write_record
from specdec.tasks import benches
from specdec.tracking import log_table

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger

log = logging.getLogger(__name__)

_DRAFTING = {"specdec": "strict", "specdec_relaxed": "relaxed"}  # with their names in a sweep's table
_PROFILED = (3, 40)  # a tenth of the examples, within these bounds, is decoded again to see where the time goes


def run(config: Config, make_logger: Callable[[], "Logger"]) -> dict[str, float] | None:
    return launch(config, _evaluate, make_logger=make_logger)


def _evaluate(
    config: Config, ranks: Ranks, make_logger: Callable[[], "Logger"] | None = None
) -> dict[str, float] | None:
    options, folder = config.evaluation, config.output_path
    if options.traces < 0:
        raise SpecDecError(f"evaluation.traces must be at least 0, not {options.traces}.")
    given = benches.systems(config, options.systems)
    bench = benches.open_bench(config, ranks, options.split, given["greedy"])
    _spare_the_sources(bench, folder)
    given = benches.runnable(given, bench)
    systems = {name: bench.system(settings, verify=name != "drafter_only") for name, settings in given.items()}
    outcomes = bench.run(systems)
    if not ranks.first:
        return None

    _write_outputs(folder, outcomes)
    report = _report(config, bench, systems, outcomes)
    examples = _shown(bench, outcomes, options.traces)
    write_record(folder / "report.json", report, FORMAT_VERSION)
    write_text(folder / "report.html", render(report, examples))
    results(report, options.all_scores).print()
    if make_logger is not None:
        _log(make_logger(), report, examples)
    log.info("The outputs, report.json and report.html are in %s", folder)
    return _headline(report["systems"], bench.quality)


def _spare_the_sources(bench: Bench, folder: Path) -> None:
    for file in bench.files:
        if file.resolve() in {(folder / f"{name}.txt").resolve() for name in SYSTEMS}:
            raise SpecDecError(f"This evaluation reads {file}, and would write over it. Choose another output_dir.")


def _write_outputs(folder: Path, outcomes: Mapping[str, Outcome]) -> None:
    for name, outcome in outcomes.items():
        write_text(folder / f"{name}.txt", "".join(f"{one_line(text)}\n" for text in outcome.texts))


def _report(
    config: Config, bench: Bench, systems: Mapping[str, System], outcomes: Mapping[str, Outcome]
) -> dict[str, Any]:
    figures = bench.figures(outcomes)
    if bench.references is not None and bench.metric == "bleu":
        outputs = {name: outcome.texts for name, outcome in outcomes.items()}
        language = None if benches.tokenised(config, bench) else config.data.target
        _add_paper_scores(figures, outputs, bench.references, language)
    drafting = {name: outcomes[name].rows for name in _DRAFTING if name in outcomes}
    batch = systems["greedy"].settings.batch_size or 1
    profiled = _spread(len(bench.sources), max(min(len(bench.sources) // 10, _PROFILED[1]), _PROFILED[0], batch))
    sample = [bench.sources[index] for index in profiled]
    decoding = {name: asdict(system.settings) for name, system in systems.items()}
    return {
        "systems": figures,
        "drafting": {
            name: {"acceptance_by_position": acceptance_by_position(rows), "round_sizes": round_sizes(rows)}
            for name, rows in drafting.items()
        },
        "by_source_length": time_by_length(
            list(map(len, bench.sources)), {name: outcome.seconds for name, outcome in outcomes.items()}
        ),
        "time_shares": {
            "examples": len(sample),
            "systems": {name: time_shares(system, sample) for name, system in systems.items()},
        },
        "settings": benches.recorded_settings(config) | {"decoding": decoding},
        **bench.record(),
    }


def _add_paper_scores(
    figures: dict[str, Figures], outputs: dict[str, list[str]], references: list[str], language: str | None
) -> None:
    def tokenised(texts: list[str]) -> list[str]:
        return texts if language is None else moses_tokenised(texts, language)

    wanted = tokenised(references)
    for name, texts in outputs.items():
        figures[name] |= paper_bleu(tokenised(texts), wanted)
    if "beam" in outputs:
        others = {name: texts for name, texts in outputs.items() if name != "beam"}
        for name, p in p_values(others, outputs["beam"], references).items():
            figures[name]["p_value_vs_beam"] = p


def _spread(total: int, count: int) -> list[int]:
    """At most `count` indices, evenly over the examples, so that they are not all from its first document."""
    count = min(count, total)
    return [index * total // count for index in range(count)]


def _shown(bench: Bench, outcomes: Mapping[str, Outcome], count: int) -> list[Shown]:
    tokenizer, eos = bench.decoder.tokenizer, bench.decoder.engine.generation.eos
    return [
        Shown(
            number=index + 1,
            source=bench.texts[index],
            reference=None if bench.references is None else bench.references[index],
            outputs={name: outcome.texts[index] for name, outcome in outcomes.items()},
            traces={name: trace(outcomes[name].rows[index], tokenizer, eos) for name in _DRAFTING if name in outcomes},
        )
        for index in _spread(len(bench.sources), count)
    ]


def _log(logger: "Logger", report: Mapping[str, Any], examples: list[Shown]) -> None:
    metrics = {f"{name}/{key}": value for name, figures in report["systems"].items() for key, value in figures.items()}
    for name, drafting in report["drafting"].items():
        for position, counts in enumerate(drafting["acceptance_by_position"], 1):
            metrics[f"{name}/acceptance_{position}"] = counts["kept"] / counts["drafted"]
    logger.log_metrics(metrics, step=0)
    samples = ([example.source, example.reference, *example.outputs.values()] for example in examples)
    log_table(logger, "evaluation/samples", ["source", "reference", *report["systems"]], samples)
    logger.finalize("success")


def _headline(figures: Mapping[str, Figures], quality: str) -> dict[str, float]:
    """What a sweep shows of this job: the systems that draft, or the baselines if none does."""
    shown = {name: short for name, short in _DRAFTING.items() if name in figures} or {name: name for name in figures}
    keys = ("ms_per_example", "speed_up_vs_greedy", "tokens_per_round", quality)
    return {f"{short}/{key}": figures[name][key] for name, short in shown.items() for key in keys}
