"""The models, examples and systems that a config names, for the tasks that time and score them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

from specdec.api.decoder import Decoder
from specdec.cluster.ranks import Ranks
from specdec.config import Config
from specdec.data.corpora.corpus import MissingSplitError
from specdec.data.formats.lines import read_lines
from specdec.data.tokenizers.bpe import unsegment
from specdec.errors import SpecDecError, unknown
from specdec.evaluation.bench import Bench
from specdec.evaluation.scores import METRICS
from specdec.evaluation.systems import NEED_A_DRAFTER, system_settings
from specdec.storage.files import ensure_writable
from specdec.tasks import corpora, inputs

log = logging.getLogger(__name__)

Number = TypeVar("Number", int, float)

_RECORDED = ("name", "verifier", "drafter", "precision", "drafter_precision", "data", "evaluation")


def systems(config: Config, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The checked settings of those named systems that the drafter allows. Greedy is always among them."""
    options = config.evaluation
    inputs.verifier_path(config)
    drafter = inputs.drafter(config)
    given = system_settings(["greedy", *names], config.decoding, options.num_beams, options.beta, options.tau)
    return given if drafter else _without(given, NEED_A_DRAFTER, "There is no drafter")


def runnable(given: dict[str, dict[str, Any]], bench: Bench) -> dict[str, dict[str, Any]]:
    """Only a drafter that has been loaded tells whether it can do without its verifier."""
    alone = bench.decoder.engine.drafter_decodes_alone
    return given if alone else _without(given, ["drafter_only"], "The drafter cannot decode alone")


def _without(given: dict[str, dict[str, Any]], names: Sequence[str], reason: str) -> dict[str, dict[str, Any]]:
    if skipped := [name for name in given if name in names]:
        log.warning("%s, so these do not run: %s", reason, ", ".join(skipped))
    return {name: settings for name, settings in given.items() if name not in skipped}


def require_drafter(config: Config) -> None:
    inputs.verifier_path(config)
    if inputs.drafter(config) is None:
        raise SpecDecError(f"task={config.task} measures a drafter, and there is none. Set drafter.path.")


def grid(key: str, values: Sequence[Number], least: int) -> list[Number]:
    if not values or not all(value >= least for value in values):
        raise SpecDecError(f"{key} must list numbers of at least {least}, as in [{least},5], not {list(values)}.")
    return sorted(set(values))


def open_bench(config: Config, ranks: Ranks, split: str, greedy: Mapping[str, Any]) -> Bench:
    """Whatever can be refused without the models is, before they load."""
    metric = config.evaluation.metric
    if metric not in (*METRICS, "none"):
        raise unknown("metric", metric, (*METRICS, "none"))
    texts, references, read = ranks.once(lambda: _examples(config, split))
    ranks.once(lambda: ensure_writable(config.output_path))
    decoder = inputs.load_decoder(config)
    if decoder.tokenizer is None:
        raise SpecDecError(f"{config.verifier.path} has no tokenizer, so it cannot read text. Add its files.")
    if references is not None and _segmented(decoder):  # the model joins the pieces of what it writes
        references = list(map(unsegment, references))
    names = [f"Example {number}" for number in range(1, len(texts) + 1)]
    sources = decoder.encode(texts, decoder.engine.settings(greedy), names)
    return Bench(decoder, texts, sources, None if metric == "none" else references, read, metric, ranks)


def tokenised(config: Config, bench: Bench) -> bool:
    """Whether outputs and references are tokenised text already."""
    return config.evaluation.tokenised or config.data.segmented or _segmented(bench.decoder)


def _segmented(decoder: Decoder) -> bool:
    return getattr(decoder.tokenizer, "segmented", False)


def recorded_settings(config: Config, *more: str) -> dict[str, Any]:
    return {key: value for key, value in asdict(config).items() if key in (*_RECORDED, *more)}


def _examples(config: Config, name: str) -> tuple[list[str], list[str] | None, list[Path]]:
    """Sources, references if there are any, and the files that they came from."""
    data = config.data
    if config.input:
        file = Path(config.input).expanduser()
    else:
        try:
            split = corpora.split(data, name)
            sources, references = zip(*corpora.first_examples(data, list(split.pairs()), f"data.{name}"), strict=True)
            return list(sources), list(references), split.files
        except MissingSplitError:
            if name != "test" or not data.samples or data.test not in data.samples:
                raise
        file = Path(str(files("specdec.data") / "samples" / data.samples[data.test]))
        log.info("Using bundled model-written sentences, with no references. data.samples=null gets %s", data.test)
    texts = corpora.first_examples(data, [line for line in read_lines(file) if line.strip()], str(file))
    return texts, None, [file] if file.is_file() else []  # a pipe cannot be read again for its hash
