"""`task=evaluate`: time and score greedy, beam search and SpecDec on the same examples."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specdec.config import Config, flatten
from specdec.data.corpus import MissingSplitError
from specdec.data.lines import one_line, read_lines
from specdec.errors import SpecDecError, unknown
from specdec.evaluation.provenance import provenance
from specdec.evaluation.report import FORMAT_VERSION, figures, print_report
from specdec.evaluation.scores import METRICS
from specdec.evaluation.systems import NEED_A_DRAFTER, System, system_settings
from specdec.evaluation.timing import take_turns
from specdec.storage import digest, ensure_writable, write_json, write_text
from specdec.tasks import corpora, inputs

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger

log = logging.getLogger(__name__)

_TURNS = 50  # at most; a longer turn lets a small model's weights stay in the processor's cache, as in real use
_BATCHES_A_TURN = 4  # at least, so that finished rows have waiting ones to give their places to


def run(config: Config, make_logger: Callable[[], "Logger"]) -> None:
    options, output_dir = config.evaluation, Path(config.output_dir).expanduser()
    if options.metric not in METRICS:
        raise unknown("metric", options.metric, METRICS)
    given = system_settings(_system_names(config), config.decoding, options.num_beams, options.beta, options.tau)
    texts, references, read = _examples(config)
    ensure_writable(output_dir)

    decoder = inputs.load_decoder(config)
    engine = decoder.engine
    systems = {name: System(engine, engine.settings(own), name != "drafter_only") for name, own in given.items()}
    settings = systems["greedy"].settings
    sources = decoder.encode(texts, settings, [f"Example {number}" for number in range(1, len(texts) + 1)])
    batch = settings.batch_size or 1
    timed = take_turns(systems, sources, max(len(sources) // _TURNS, batch * _BATCHES_A_TURN if batch > 1 else 1))

    results, signature = {}, None
    for name, system in timed.items():
        outputs = [decoder.result(row).text for row in system.outputs]
        write_text(output_dir / f"{name}.txt", "".join(f"{one_line(text)}\n" for text in outputs))
        results[name] = figures(system, timed["greedy"].outputs)
        if references is not None:
            scores, signature = METRICS[options.metric](outputs, references)
            results[name] |= scores
    report = {
        "examples": len(sources),
        "systems": results,
        "signature": signature,
        "settings": _settings(config, systems),
        "files": {str(file): digest(file) for file in read},
        **provenance(engine.verifier.device, decoder.kernels),
    }
    write_json(output_dir / "report.json", report, FORMAT_VERSION)
    print_report(report)
    logger = make_logger()
    logger.log_metrics(flatten(results), step=0)
    logger.finalize("success")
    log.info("The outputs and report.json are in %s", output_dir)


def _system_names(config: Config) -> list[str]:
    """Greedy decoding always runs: every other system is held against it."""
    names = ["greedy", *config.evaluation.systems]
    inputs.verifier_path(config)
    drafter = inputs.drafter_path(config)
    if "drafter_only" in names and drafter in (None, "copy"):
        raise SpecDecError("drafter_only needs a drafter that is a model. Set drafter.path to one.")
    if drafter is None and (skipped := [name for name in names if name in NEED_A_DRAFTER]):
        log.warning("There is no drafter, so these do not run: %s", ", ".join(skipped))
        return [name for name in names if name not in skipped]
    return names


def _examples(config: Config) -> tuple[list[str], list[str] | None, list[Path]]:
    """Sources, references if there are any, and the files that they came from."""
    data, name = config.data, config.evaluation.split
    if config.input:
        file = Path(config.input).expanduser()
    else:
        try:
            split = corpora.split(data, name)
            sources, references = zip(*corpora.first_examples(data, list(split.pairs()), f"data.{name}"), strict=True)
            return list(sources), list(references), split.files
        except MissingSplitError:
            if name != "test" or data.test not in data.samples:
                raise
        file = Path(str(files("specdec.data") / "samples" / data.samples[data.test]))
        log.info("data.root does not hold %s: using the bundled model-written sample, with no references", data.test)
    return corpora.first_examples(data, [line for line in read_lines(file) if line.strip()], str(file)), None, [file]


def _settings(config: Config, systems: dict[str, System]) -> dict[str, Any]:
    keys = ("name", "verifier", "drafter", "precision", "drafter_precision", "data", "evaluation")
    chosen = {key: value for key, value in asdict(config).items() if key in keys}
    return chosen | {"decoding": {name: asdict(system.settings) for name, system in systems.items()}}
