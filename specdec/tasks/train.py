"""`task=train`: train or fine-tune a verifier or, if `model.block_size` is set, a Spec-Drafter for `verifier.path`."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.loggers import Logger

from specdec.api.pretrained import read_verifier
from specdec.cluster.launch import launch
from specdec.cluster.ranks import Ranks
from specdec.config import Config
from specdec.data.datamodule import Example, ParallelText
from specdec.data.prepared import cut
from specdec.data.tokenizers import Tokenizer
from specdec.decoding.settings import Settings
from specdec.errors import SpecDecError
from specdec.models.architecture import Architecture
from specdec.models.drafters.spec import SpecDrafter
from specdec.models.io.checkpoint import Checkpoint, GenerationConfig, Network, assemble, build
from specdec.models.io.folder import read_folder, write_folder
from specdec.models.io.locating import model_files
from specdec.storage.cache import cache_root, digest
from specdec.tasks import corpora, inputs
from specdec.tasks.distill import distilled_pairs, output_settings
from specdec.tasks.prepare import training_pairs, vocabulary
from specdec.tracking import log_model
from specdec.training.drafter import DrafterModule
from specdec.training.fitting import check_trainer, fit, make_trainer
from specdec.training.inheritance import inherit
from specdec.training.module import Seq2SeqModule, Validation
from specdec.training.optimisation import accumulation
from specdec.training.resuming import BEST_FOLDER, CHECKPOINT_FILE, MODEL_FOLDER, SaveLast, claim
from specdec.training.selection import KeepBest, ranked
from specdec.training.verifier import VerifierModule

log = logging.getLogger(__name__)

# The keys, or starts of keys, that shape a model or its training.
_SHAPING = (
    *("seed", "model.", "optimisation.", "trainer.max_steps", "trainer.gradient_clip_val", "decoding.prefix"),
    *("data.source", "data.target", "data.vocab_size", "data.segmented"),
    *("data.max_length", "data.truncate", "data.batch_tokens"),
)
_SHAPING_DRAFTER = ("masking.", "drafter.inherit", "distill.enabled")
_SHAPING_TARGETS = ("distill.num_beams", "distill.recombined", "distill.keep_unfinished", "precision")
_SHAPING_SELECTION = ("validation.num_beams", "validation.keep_best", "evaluation.metric", "data.limit")


def run(config: Config, make_logger: Callable[[], Logger]) -> dict[str, float] | None:
    """Returns the model's validation scores, on the first rank."""
    check_trainer(config.trainer, config.checkpoint_every)
    if _is_drafter(config) or config.verifier.path:
        inputs.verifier_path(config)
    return launch(config, _train, make_logger=make_logger)


def _train(config: Config, ranks: Ranks, make_logger: Callable[[], Logger] | None = None) -> dict[str, float] | None:
    config = _with_accumulation(config, ranks)
    output_dir = config.output_path
    ranks.require_shared(output_dir, "output_dir")
    ranks.require_shared(cache_root(), "SPECDEC_CACHE")
    valid = ranks.first_then_all(lambda: list(corpora.split(config.data, "valid").pairs()))
    sources, references = zip(*corpora.first_examples(config.data, valid, "data.valid"), strict=True)
    tokenizer = ranks.first_then_all(lambda: vocabulary(config))
    recipe = ranks.once(lambda: _recipe(config, ranks, tokenizer))
    module = _module(config, ranks, tokenizer)
    positions = min(module.network.architecture.max_positions, module.engine().verifier.architecture.max_positions)
    encoded = tokenizer.encode([(config.decoding.get("prefix") or "") + source for source in sources])
    examples = [Example(cut(ids, positions), reference) for ids, reference in zip(encoded, references, strict=True)]

    def write(folder: Path) -> None:
        provenance = {
            "experiment": config.name,
            "updates": trainer.global_step,
            "criterion": f"valid/{module.criterion}",
        }
        provenance |= {"verifier": config.verifier.path, "recipe": recipe, **module.latest_scores}
        write_folder(folder, module.network, module.engine().generation, tokenizer.files, provenance)

    with ExitStack() as held:
        ranks.once(lambda: held.enter_context(claim(output_dir, recipe)))
        last, keep = SaveLast(output_dir / CHECKPOINT_FILE, config.checkpoint_every), config.validation.keep_best
        logger = make_logger() if ranks.first and make_logger else None
        trainer = make_trainer(
            config.trainer, ranks, logger, last, [KeepBest(output_dir / BEST_FOLDER, keep, write)] if keep else []
        )
        if _distils(config):
            pairs = distilled_pairs(config, ranks, tokenizer)
        else:
            pairs = ranks.first_then_all(lambda: training_pairs(config, tokenizer))
        fit(trainer, module, ParallelText(pairs, examples, config.data.batch_tokens, config.seed), last.file)
        if not ranks.first:
            return None

        if trainer.global_step < trainer.max_steps:
            log.warning("Stopped after update %s. The same command goes on.", f"{trainer.global_step:,}")
        folder, scores = output_dir / MODEL_FOLDER, module.latest_scores
        if best := ranked(output_dir / BEST_FOLDER):
            checkpoint, provenance = read_folder(best[0].folder), best[0].provenance
            write_folder(folder, checkpoint.network, checkpoint.generation, tokenizer.files, provenance)
            scores = {name: score for name, score in provenance.items() if name.startswith("valid/")}
            log.info("The best checkpoint is that of update %s", f"{provenance['updates']:,}")
        else:
            write(folder)
    log_model(logger, folder)
    print(folder, *(f"{name} {score:.2f}" for name, score in scores.items() if "acceptance" not in name), sep="\n")
    return scores


def _is_drafter(config: Config) -> bool:
    return config.model.get("block_size") is not None


def _distils(config: Config) -> bool:
    return config.distill.enabled and (_is_drafter(config) or bool(config.distill.teacher))


def _with_accumulation(config: Config, ranks: Ranks) -> Config:
    """`config` with the batches that these ranks need for `optimisation.tokens_per_update`."""
    per_update, accumulated = config.optimisation.tokens_per_update, config.trainer.get("accumulate_grad_batches")
    tokens = config.data.batch_tokens
    if per_update is not None:
        if accumulated is not None:
            raise SpecDecError(
                "trainer.accumulate_grad_batches follows from optimisation.tokens_per_update. Set one of them to null."
            )
        accumulated, tokens = accumulation(per_update, tokens, ranks.size)
        if ranks.first:
            log.info("An update is %d × %d × %s (ranks × batches × tokens)", ranks.size, accumulated, f"{tokens:,}")
    trainer = config.trainer | {"accumulate_grad_batches": accumulated or 1}
    return replace(config, trainer=trainer, data=replace(config.data, batch_tokens=tokens))


def _recipe(config: Config, ranks: Ranks, tokenizer: Tokenizer) -> dict[str, Any]:
    """All that a resumed run must have in common with its start."""
    shaping = _SHAPING + _SHAPING_DRAFTER * _is_drafter(config) + _SHAPING_TARGETS * _distils(config)
    shaping += _SHAPING_SELECTION if config.validation.keep_best else ("validation.keep_best",)
    recipe = config.under(shaping)
    recipe["batches an update (trainer.devices × accumulation)"] = (
        ranks.size * config.trainer["accumulate_grad_batches"]
    )
    recipe["decoding"] = output_settings(config)
    teacher = config.distill.teacher if _distils(config) else None
    contents = {
        "data.train": corpora.split(config.data, "train").files,
        "data.valid": corpora.split(config.data, "valid").files if config.validation.keep_best else None,
        "the vocabulary": tokenizer.files,
        "verifier.path": config.verifier.path and model_files(config.verifier.path),
        "distill.teacher": teacher and model_files(teacher),
    }
    return recipe | {f"{key} (content)": digest(files) if files else None for key, files in contents.items()}


def _module(config: Config, ranks: Ranks, tokenizer: Tokenizer) -> Seq2SeqModule:
    verifier, given = None, None
    if config.verifier.path:
        verifier, (given, _) = read_verifier(config.verifier.path)
    if verifier and verifier.architecture.prompted:
        raise SpecDecError(f"{config.verifier.path} has no encoder, which task=train needs. Use experiment=adapt.")
    if given and given.generation.language_field:
        raise SpecDecError(
            f"{config.verifier.path} starts its output with a language code, which training does not supply. "
            "Use a model for one direction."
        )
    network = _network(config, tokenizer, given)
    if config.data.max_length > network.architecture.max_positions:
        raise SpecDecError(
            f"data.max_length is greater than the model's {network.architecture.max_positions} positions. "
            "Lower it, or raise model.max_positions."
        )
    log.info("%s weights", f"{sum(weight.numel() for weight in network.parameters()):,}")
    eos = tokenizer.encode_targets([""])[0][-1]
    generation = given.generation if given else GenerationConfig(start=eos, eos=[eos])
    generation = replace(generation, defaults=generation.defaults | output_settings(config))

    optimisation, options = config.optimisation, config.validation
    settings = {"block_size": network.architecture.block_size or 0, "batch_size": options.batch_size}
    settings["num_beams"] = 1 if _is_drafter(config) else options.num_beams
    Settings.resolve(settings, generation.defaults)
    validation = Validation(tokenizer, ranks, settings, options.samples)
    if not isinstance(network, SpecDrafter):
        return VerifierModule(network, optimisation, validation, generation, config.evaluation.metric)
    assert verifier is not None
    inherit(network, verifier, config.drafter.inherit)
    return DrafterModule(network, optimisation, validation, config.masking, verifier, generation)


def _network(config: Config, tokenizer: Tokenizer, given: Checkpoint | None) -> Network:
    """New weights, or for a verifier those that were `given`, to fine-tune."""
    if given and not _is_drafter(config):
        changes = {key: value for key, value in config.model.items() if value is not None}
        if fixed := sorted(changes.keys() - {"dropout", "embedding_dropout"}):
            raise SpecDecError(
                f"Fine-tuning {config.verifier.path} cannot change model.{fixed[0]}. Leave that out (model=transformer "
                "sets nothing), or set verifier.path=null to train from scratch, or model.block_size for a drafter."
            )
        weights = {name: weight.detach().clone() for name, weight in given.network.named_parameters()}
        return assemble(replace(given.network.architecture, **changes), weights, given.folder)
    vocab_size = given.network.architecture.vocab_size if given else max(tokenizer.vocabulary().values()) + 1
    tokens = {"vocab_size": vocab_size, "mask_token": tokenizer.vocabulary().get("<unk>")}
    architecture = Architecture.from_options({**config.model, **tokens})
    torch.manual_seed(config.seed)
    network = build(architecture)
    network.initialise()
    return network
