"""`task=adapt`: from a verifier and a file of sources to a drafter that reads its states, in a stated time."""

import logging
import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch

from specdec.api.decoder import Decoder, load
from specdec.api.pretrained import read_verifier
from specdec.cluster.placement import place
from specdec.config import Config
from specdec.data.corpora.corpus import MissingSplitError
from specdec.data.formats.lines import read_lines
from specdec.data.prepared import chunks
from specdec.data.recombination import InMemory, recombine
from specdec.data.states import StateStore
from specdec.decoding.settings import Settings
from specdec.errors import SpecDecError
from specdec.evaluation.payoff import measure_payoff
from specdec.models.drafters.states import KINDS, Shape
from specdec.models.io.locating import model_files
from specdec.models.io.state_folder import state_config, write_state_drafter
from specdec.models.transformer import Transformer
from specdec.storage.cache import digest
from specdec.tasks.parts import components, corpora, inputs
from specdec.tracking import Loggers
from specdec.training.adapting import AdaptModule, StoredStates, choose_shortlist, fit_to_verifier
from specdec.training.collecting import collect_states
from specdec.training.fitting import check_trainer, fit, seconds_in
from specdec.training.networks import require_text
from specdec.training.resuming import CHECKPOINT_FILE, MODEL_FOLDER, claim

log = logging.getLogger(__name__)

_MOST_SOURCES = 2_000_000  # drawn from a larger input
_FEWEST_SOURCES = 10
_MEASURING_SHARE, _MEASURING_SECONDS = 0.03, 60
_STARTING_SECONDS = 20  # for imports, and for loading the verifier three times
_STEPS = 10**9  # the clock ends the run, unless trainer.max_steps does first
_SHAPING = (
    *("seed", "adapt.", "optimisation.learning_rate", "optimisation.weight_decay", "data.batch_tokens"),
    *("trainer.max_time", "trainer.max_steps", "decoding.prefix"),
    *("decoding.source_language", "decoding.target_language"),
)
_WHEN_SET = ("decoding.bad_words", "decoding.suppress_tokens", "decoding.target_prefix", "decoding.logits_processors")


def run(config: Config, make_logger: Callable[[], Loggers]) -> dict[str, float]:
    options, output_dir = config.adapt, config.output_path
    seconds = _check(config)
    measuring = min(_MEASURING_SHARE * seconds, _MEASURING_SECONDS)
    working = max(seconds - measuring - _STARTING_SECONDS, seconds / 2)
    name, (files, lines) = inputs.verifier_path(config), _text(config)
    held_out, sources = _sources(lines, files[0], options.held_out, config.seed)
    recipe = config.under(_SHAPING) | {key: value for key, value in config.under(_WHEN_SET).items() if value}
    recipe |= {"input (content)": digest(files), "verifier.path (content)": digest(model_files(name))}

    with claim(output_dir, recipe, work=["states"], optional=_WHEN_SET):
        store = _generate(config, sources, output_dir / "states", options.generation_share * working)
        verifier, _ = read_verifier(name)
        module = _train(config, verifier, store, max(working - store.summary.seconds, working / 4), make_logger)
        provenance = {"recipe": recipe, "updates": module.global_step, "trained_tokens": module.tokens}
        provenance |= {"training_seconds": module.spent, "states": asdict(store.summary)}
        folder = output_dir / MODEL_FOLDER
        write_state_drafter(folder, module.network, verifier, name, provenance)
    loggers = Loggers(module.loggers)
    loggers.log_model(folder)
    sizes = [
        sum(w.numel() for w in weights) for weights in (module.network.own_weights().values(), verifier.parameters())
    ]
    print(f"{folder}: {sizes[0]:,} weights, {sizes[0] / sizes[1]:.1%} of the verifier's")

    decoder = load(
        name, folder, device=config.device, precision=config.precision, drafter_precision=config.drafter_precision
    )
    given = _decoding(config, decoder)
    held_out_ids = decoder.encode(held_out, decoder.settings(given))
    payoff = measure_payoff(decoder.engine, given, held_out_ids, options.block_size, measuring)
    payoff.table().publish(output_dir / "payoff")
    scores = {"speed_up": payoff.speed_up, "tokens_per_round": payoff.tokens_per_round}
    loggers.log_metrics({f"valid/{key}": value for key, value in scores.items()}, module.global_step)
    loggers.finalize("success")
    return scores


def _check(config: Config) -> float:
    """Refuse bad settings before the long work. Returns the seconds that the whole run has."""
    options, trainer, settings = config.adapt, config.trainer, Settings.resolve(config.decoding)
    _shape(config, shortlist=1 if options.shortlist is None else options.shortlist, verifier_width=1)
    check_trainer(trainer | {"max_steps": _STEPS if trainer["max_steps"] is None else trainer["max_steps"]})
    if trainer.get("fast_dev_run"):
        raise SpecDecError("trainer.fast_dev_run is for task=train. To try adapt, give it a short trainer.max_time.")
    if settings.do_sample or settings.num_beams > 1 or settings.beta > 1 or settings.rule:
        raise SpecDecError(
            "adapt learns and measures greedy decoding. Drop do_sample, num_beams, beta and rule for it."
        )
    if config.data.batch_tokens == "auto":
        raise SpecDecError("adapt makes an update of each batch, so data.batch_tokens cannot be auto. Give a number.")
    if settings.prefixes:
        raise SpecDecError("adapt shuffles its sources, so it takes one decoding.target_prefix for all, and no list.")
    if place(config)[0].size > 1 or (trainer["accumulate_grad_batches"] or 1) > 1:
        raise SpecDecError("adapt trains on one device, a batch an update. Drop trainer.devices and the like.")
    return seconds_in(trainer["max_time"])


def _decoding(config: Config, decoder: Decoder) -> dict[str, Any]:
    """The `decoding` keys as the engine takes them, with ids in place of words."""
    given = inputs.decoding(config.decoding) | {"truncate": True}
    settings = decoder.settings(given)
    return given | {"bad_words": settings.bad_words, "target_prefix": settings.target_prefix}


def _text(config: Config) -> tuple[list[Path], Iterable[str]]:
    """The files that sources come from, and the sources: `input`, or `adapt.sources`, or else `data.train`."""
    data = config.data
    if not (config.input or config.adapt.sources or data.train):
        raise SpecDecError("adapt needs text like that which the model will be given. Set input to a file of it.")
    if config.input:
        files = [Path(config.input).expanduser()]
    else:
        try:
            files = [file for pattern in config.adapt.sources for file in corpora.matching(data, pattern)]
        except MissingSplitError:
            if not data.train:
                raise
            log.info("data.root does not hold adapt.sources, so the sources are those of %s", data.train)
            files = []
    if files:
        return files, (line for file in files for line in read_lines(file, data.encoding))
    split = corpora.split(data, "train")
    return split.files, (source for source, _ in split.pairs())


def _sources(lines: Iterable[str], file: Path, held_out: int, seed: int) -> tuple[list[str], list[str]]:
    """Those held out and the rest: a shuffled sample of the lines, with no blank and no repeat."""
    generator, sample = random.Random(seed), list[str]()
    for count, line in enumerate(line for line in lines if line.strip()):
        if count < _MOST_SOURCES:
            sample.append(line)
        elif (place := generator.randint(0, count)) < _MOST_SOURCES:
            sample[place] = line
    sample = list(dict.fromkeys(sample))
    if len(sample) < _FEWEST_SOURCES:
        raise SpecDecError(f"{file} has {len(sample)} different sources. A useful drafter takes thousands.")
    generator.shuffle(sample)
    held_out = min(held_out, len(sample) // 10)
    return sample[:held_out], sample[held_out:]


def _generate(config: Config, texts: list[str], folder: Path, seconds: float) -> StateStore:
    # These states only teach the drafter, so the verifier may run as loosely as a drafter does.
    decoder = load(inputs.verifier_path(config), device=config.device, precision=inputs.drafter_precision(config))
    require_text(decoder.engine.verifier, config.verifier.path or "")
    store = StateStore(folder, decoder.engine.verifier.architecture.width)
    settings = decoder.settings(_decoding(config, decoder) | {"block_size": 0, "batch_size": None})
    if not store.summary.finished:
        log.info("The verifier decodes the sources, for at most %.0f s", max(seconds - store.summary.seconds, 0))
    sources = _encoded(decoder, settings, texts, config.adapt.recombined, config.seed)
    collect_states(decoder.engine, settings, sources, store, seconds, config.adapt.disk_gigabytes * 1e9)
    summary = store.summary
    if summary.tokens - summary.examples < 2:
        raise SpecDecError(f"adapt.disk_gigabytes leaves no room for any output. Raise it, and delete {folder}.")
    log.info(
        "%s outputs for %s real sources: %s tokens, %.2f GB of states in %s",
        *(f"{count:,}" for count in (summary.examples, len(texts), summary.tokens - summary.examples)),
        store.bytes / 1e9,
        folder,
    )
    return store


def _encoded(decoder: Decoder, settings: Settings, texts: list[str], extra: float, seed: int) -> Iterator[list[int]]:
    seen: dict[tuple[int, ...], None] = {}
    for chunk in chunks(texts, 1000):
        for source in decoder.encode(chunk, settings):
            seen[tuple(source)] = None
            yield source
    longest = max(map(len, seen))
    for source in recombine(InMemory(seen), round(extra * len(texts)), seed):
        if len(source) <= longest and tuple(source) not in seen:
            yield source


def _shape(config: Config, **measured: Any) -> Shape:
    chosen = {key: value for key, value in asdict(config.adapt).items() if key in {f.name for f in fields(Shape)}}
    return Shape(**chosen | measured)


def _train(
    config: Config, verifier: Transformer, store: StateStore, seconds: float, make_logger: Callable[[], Loggers]
) -> AdaptModule:
    options, rates = config.adapt, config.optimisation
    shortlist = choose_shortlist(store.token_counts(verifier.architecture.vocab_size), options.shortlist)
    cross = verifier.encoder is not None
    shape = _shape(config, shortlist=len(shortlist), verifier_width=verifier.architecture.width, cross=cross)
    torch.manual_seed(config.seed)
    network = KINDS[shape.kind](shape)
    fit_to_verifier(network, shortlist, verifier, store)
    module = AdaptModule(network, verifier, options, rates.learning_rate, rates.weight_decay, seconds)
    module.model_config = state_config(network, verifier, inputs.verifier_path(config), {})
    module.shows_progress = config.trainer["enable_progress_bar"]

    own = {"max_steps": config.trainer["max_steps"] or _STEPS, "max_time": None, "enable_progress_bar": False}
    trainer = components.make_trainer(replace(config, trainer=config.trainer | own), place(config)[0], make_logger())
    begun = time.monotonic()
    fit(
        trainer,
        module,
        StoredStates(store, int(config.data.batch_tokens), config.seed),
        config.output_path / CHECKPOINT_FILE,
    )
    log.info("Trained for %.0f s, to %s updates in all", time.monotonic() - begun, f"{trainer.global_step:,}")
    return module
