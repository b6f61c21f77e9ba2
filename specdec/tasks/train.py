"""`task=train`: train a verifier or, if `model.block_size` is set, a Spec-Drafter for `verifier.path`."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.loggers import Logger

from specdec.config import Config, flatten
from specdec.data.datamodule import Example, ParallelText
from specdec.data.tokenizers import EOS, SentencePiece
from specdec.errors import SpecDecError
from specdec.models.architecture import Architecture
from specdec.models.checkpoint import GenerationConfig, build
from specdec.models.folder import write_folder
from specdec.models.loading import locate, model_files, read_checkpoint
from specdec.models.transformer import Transformer
from specdec.storage import digest
from specdec.tasks import corpora, inputs
from specdec.tasks.distill import distilled_pairs
from specdec.tasks.prepare import training_pairs, vocabulary
from specdec.training.drafter import DrafterModule, Masking
from specdec.training.fitting import fit, make_trainer
from specdec.training.inheritance import inherit
from specdec.training.module import Optimisation, Seq2SeqModule
from specdec.training.resuming import CHECKPOINT_FILE, claim
from specdec.training.verifier import VerifierModule

log = logging.getLogger(__name__)

_GENERATION = GenerationConfig(start=EOS, eos=[EOS])
_SHAPING = (  # the keys that shape a model or its training
    "seed",
    "model.",
    "optimisation.",
    *(f"data.{key}" for key in ("source", "target", "vocab_size", "max_length", "batch_tokens")),
    *(f"trainer.{key}" for key in ("max_steps", "accumulate_grad_batches", "gradient_clip_val")),
)
_SHAPING_DRAFTER = ("masking.", "drafter.inherit", "distill.num_beams", "distill.recombined", "precision")


def run(config: Config, make_logger: Callable[[], Logger]) -> None:
    drafter = config.model.get("block_size") is not None
    if config.verifier.path and not drafter:
        raise SpecDecError("A verifier trains from scratch: drop verifier.path, or set model.block_size for a drafter.")
    verifier = locate(inputs.verifier_path(config)) if drafter else None
    output_dir = Path(config.output_dir).expanduser()
    checkpoint = output_dir / CHECKPOINT_FILE
    valid = corpora.first_examples(config.data, list(corpora.split(config.data, "valid").pairs()), "data.valid")
    trainer = make_trainer(config.trainer, make_logger(), checkpoint, config.checkpoint_every)

    recipe = _recipe(config, verifier) | {"trainer.devices (in all)": trainer.world_size}
    claim(output_dir, recipe)
    tokenizer = vocabulary(config)
    module = _module(config, tokenizer, verifier)
    pairs = distilled_pairs(config, tokenizer) if drafter else training_pairs(config, tokenizer)
    sources, references = zip(*valid, strict=True)
    positions = module.network.architecture.max_positions
    examples = [Example(ids[:positions], text) for ids, text in zip(tokenizer.encode(sources), references, strict=True)]

    scores = fit(trainer, module, ParallelText(pairs, examples, config.data.batch_tokens, config.seed), checkpoint)
    if trainer.is_global_zero:
        provenance = {"experiment": config.name, "updates": trainer.global_step, "recipe": recipe, **scores}
        write_folder(output_dir / "model", module.network, _GENERATION, [tokenizer.file], provenance)
        print(output_dir / "model", *(f"{name} {score:.2f}" for name, score in scores.items()), sep="\n")


def _recipe(config: Config, verifier: Path | None) -> dict[str, Any]:
    shaping = _SHAPING + _SHAPING_DRAFTER if verifier else _SHAPING
    recipe = {key: value for key, value in flatten(asdict(config)).items() if key.startswith(shaping)}
    recipe["data.train (content)"] = digest(corpora.split(config.data, "train").files)
    if verifier:
        recipe["verifier.path (content)"] = digest(model_files(verifier))
    return recipe


def _module(config: Config, tokenizer: SentencePiece, verifier_folder: Path | None) -> Seq2SeqModule:
    architecture = Architecture.from_options({**config.model, "vocab_size": len(tokenizer.vocabulary())})
    if config.data.max_length > architecture.max_positions:
        raise SpecDecError("data.max_length is greater than model.max_positions. Lower the one or raise the other.")
    optimisation = Optimisation(**{k: v for k, v in asdict(config.optimisation).items() if k != "tokens_per_update"})
    torch.manual_seed(config.seed)
    network = build(architecture)
    network.initialise()
    log.info("%s weights", f"{sum(weight.numel() for weight in network.parameters()):,}")
    if isinstance(network, Transformer):
        return VerifierModule(network, optimisation, _GENERATION, tokenizer)

    assert verifier_folder is not None
    verifier = read_checkpoint(verifier_folder)
    if not isinstance(verifier.network, Transformer):
        raise SpecDecError(f"{verifier_folder} is a Spec-Drafter. Set verifier.path to its verifier.")
    inherit(network, verifier.network, config.drafter.inherit)
    return DrafterModule(
        network, optimisation, Masking(**asdict(config.masking)), verifier.network, verifier.generation
    )
