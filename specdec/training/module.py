"""What the verifier's and the drafter's LightningModules share: a true per-token loss, validation, and saving."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from specdec.cluster.ranks import Ranks
from specdec.config.training import OptimisationConfig, ValidationConfig
from specdec.data.batching import Batch, reseed
from specdec.data.datamodule import Example
from specdec.data.prepared import cut
from specdec.data.tokenizers import Tokenizer
from specdec.decoding.engine import Engine
from specdec.decoding.settings import Settings
from specdec.errors import SpecDecError, unknown
from specdec.models.defaults import DEFAULTS
from specdec.models.io.checkpoint import GenerationConfig, Network
from specdec.models.io.folder import MODEL_TYPE, folder_config, model_type, write_folder
from specdec.models.io.lightning import MODEL_KEY, describe
from specdec.models.layers import Layer
from specdec.storage.records import write_record
from specdec.tracking import Loggers
from specdec.training.arguments import plain, section, supply
from specdec.training.optimisation import BUILT_IN, Clipping
from specdec.training.validation import Decoded, check_examples, gather_once

FORMAT_VERSION = 1  # of samples.json

_TRUE_PRECISIONS = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}

Options = Mapping[str, Any] | None


class Seq2SeqModule(Clipping):
    """The base of `VerifierModule` and `DrafterModule`, which pass it these arguments:

    optimisation, validation: the keys of those names on the command line. The warm-up is by default a tenth of the run.
    decoding: settings that validation follows, and that the saved model has as its defaults.
    optimizer, scheduler: callables that make them, in place of those that `optimisation` names. Neither is saved.
    compile: whether to train through `torch.compile`, or its arguments.

    Batches, ranks and accumulation steps differ in their number of tokens, so a mean of means would weigh tokens
    unevenly. Losses are summed instead, and the gradient is divided once, by the tokens of the whole update.
    """

    criterion: str  # the validation score by which checkpoints are ranked; higher is better
    verifier_name: str | None  # the model that it drafts for, or was fine-tuned from

    def __init__(
        self,
        network: Network,
        tokenizer: Tokenizer,
        generation: GenerationConfig,
        *,
        optimisation: Options = None,
        validation: Options = None,
        decoding: Options = None,
        optimizer: Callable[..., Any] | None = None,
        scheduler: Callable[..., Any] | None = None,
        compile: bool | Mapping[str, Any] = False,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore=["network", "tokenizer", "generation", "optimizer", "scheduler"])
        self.optimisation = section(OptimisationConfig, "optimisation", optimisation)
        self.validation = section(ValidationConfig, "validation", validation)
        for key in (decoding or {}).keys() - DEFAULTS:
            raise unknown("decoding key", key, DEFAULTS)
        self.network, self.tokenizer = network.train(), tokenizer
        self.generation = replace(generation, defaults=generation.defaults | plain(decoding or {}))
        self.make_optimizer = optimizer or BUILT_IN[self.optimisation.optimiser]
        self.make_scheduler = scheduler or BUILT_IN[self.optimisation.schedule]
        if not isinstance(compile, bool | Mapping):
            raise SpecDecError(f"compile must be true, false or the arguments of torch.compile, not {compile!r}.")
        self.latest_scores: dict[str, float] = {}
        self.latest_samples: list[dict[str, str]] = []
        self._warmup_given, self._compile = "warmup_steps" in (optimisation or {}), compile
        self._update: list[Tensor] = []  # (loss, its weight, target tokens) of each batch since the last update
        self._update_began = 0.0
        self._scheduled_steps: int | None = None  # `total_steps` when it last trained
        self._decoded: list[Decoded] = []
        Settings.resolve(self.settings(), self.generation.defaults)

    def token_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """(tokens, vocab) and (tokens,) -> the loss of each token. Override it to train with another loss."""
        return cross_entropy(logits, labels, reduction="none", label_smoothing=self.optimisation.label_smoothing)

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss summed over a batch's tokens, and their number."""
        raise NotImplementedError

    def engine(self) -> Engine:
        """What decodes the validation examples."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """How it decodes them, as `generate` is told."""
        raise NotImplementedError

    def scores(self, decoded: list[Decoded]) -> dict[str, float]:
        raise NotImplementedError

    @property
    def max_positions(self) -> int:
        return self.network.architecture.max_positions

    @property
    def total_steps(self) -> int | None:
        """The updates of the whole run, if the Trainer knows them."""
        total = self.trainer.estimated_stepping_batches
        return int(total) if 0 < total < math.inf else None

    def setup(self, stage: str) -> None:
        self.network.dtype = _TRUE_PRECISIONS.get(str(self.trainer.precision), self.network.dtype)
        if stage == "fit" and self._compile:
            # A layer reads tensors alone, so one graph serves every layer of a kind and every shape of batch.
            options = {"dynamic": True, **({} if self._compile is True else self._compile)}
            try:
                for layer in self.network.modules():
                    if isinstance(layer, Layer):
                        layer.compile(**options)
            except (TypeError, RuntimeError) as error:
                raise SpecDecError(f"torch.compile does not take {options}: {error}") from error

    def configure_optimizers(self) -> Any:
        given, total = self.optimisation, self.total_steps
        rates = {"lr": given.learning_rate, "betas": tuple(given.betas), "eps": given.epsilon}
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        optimizer = supply(self.make_optimizer, weights, module=self, weight_decay=given.weight_decay, **rates)
        warmup = given.warmup_steps if self._warmup_given or not total else min(given.warmup_steps, total // 10)
        scheduler = supply(self.make_scheduler, optimizer, warmup_steps=warmup, total_steps=total)
        timing: dict[str, Any] = {"interval": "step"}
        if isinstance(scheduler, ReduceLROnPlateau):  # it steps after each validation
            if scheduler.mode != "max":
                raise SpecDecError(f"valid/{self.criterion} is better when higher. Give ReduceLROnPlateau mode=max.")
            every = self.trainer.val_check_interval
            timing = {"interval": "step", "frequency": every} if type(every) is int else {"interval": "epoch"}
            timing["monitor"] = f"valid/{self.criterion}"
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **timing}}

    def on_train_start(self) -> None:
        self._update.clear()
        before, self._scheduled_steps = self._scheduled_steps, self.total_steps
        for config in self.trainer.lr_scheduler_configs if self.global_step and before != self.total_steps else ():
            # The restored rate is the old schedule's, which a finished run may have brought to zero.
            if isinstance(scheduler := config.scheduler, LambdaLR):
                for group, share in zip(scheduler.optimizer.param_groups, scheduler.lr_lambdas, strict=True):
                    group["lr"] = group["initial_lr"] * share(scheduler.last_epoch)

    def training_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        if not self._update:
            self._update_began = time.perf_counter()
        if max(batch["source"].shape[1], batch["target"].shape[1]) > self.max_positions:
            raise SpecDecError(f"A training pair is longer than {self.max_positions} positions. Lower max_length.")
        if "seed" in batch:
            reseed(batch["seed"], self.device)
        loss, tokens = self.loss(batch)
        self._update.append(torch.stack([loss.detach().float(), tokens, batch["target_lengths"].sum()]))
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._update:  # a subclass has a training_step of its own, whose loss is taken as it is
            return
        sums = self.trainer.strategy.reduce(torch.stack(self._update).sum(0), reduce_op="sum")
        loss, tokens, target_tokens = sums
        self._update.clear()
        # Lightning has averaged the summed gradients over accumulation steps and ranks.
        scale = self.trainer.accumulate_grad_batches * self.trainer.world_size / tokens
        gradients = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
        for gradient in gradients:
            gradient.mul_(scale)
        norm = torch.nn.utils.get_total_norm(gradients)
        if not norm.isfinite() and self.trainer.precision != "16-mixed":  # there the scaler skips such an update
            raise SpecDecError(
                f"Training has diverged: the gradient of update {self.global_step + 1:,} is not finite. "
                "Start again in another output_dir, with a lower optimisation.learning_rate or more warmup_steps."
            )
        self.log("train/loss", loss / tokens, prog_bar=True)
        self.log("train/learning_rate", optimizer.param_groups[0]["lr"])
        self.log("train/gradient_norm", norm)  # before clipping
        # Reading the count waits for the device, so it comes before reading the clock.
        self.log("train/tokens_per_second", float(target_tokens) / (time.perf_counter() - self._update_began))

    def decode(self, examples: list[Example]) -> list[Decoded]:
        """Decode under a tight length limit, since a half-trained model often never stops."""
        check_examples(examples)
        engine = self.engine()
        positions = min(self.max_positions, engine.verifier.architecture.max_positions)
        examples = [example._replace(source=cut(example.source, positions)) for example in examples]
        with torch.compiler.set_stance("force_eager") if self._compile else nullcontext():
            requests = engine.generate([one.source for one in examples], engine.settings(self.settings()), margin=10)
        outputs = (self.tokenizer.decode(request.tokens) for request in requests)
        return list(map(Decoded, examples, outputs, requests))

    def validation_step(self, examples: list[Example], batch_idx: int = 0) -> None:
        self._decoded += self.decode(examples)

    def test_step(self, examples: list[Example], batch_idx: int = 0) -> None:
        self._decoded += self.decode(examples)

    def predict_step(self, examples: list[Example], batch_idx: int = 0) -> list[str]:
        return [one.output for one in self.decode(examples)]

    def on_validation_epoch_end(self) -> None:
        self.latest_scores = self._score("valid", self.trainer.val_dataloaders)

    def on_test_epoch_end(self) -> None:
        self._score("test", self.trainer.test_dataloaders)

    def _score(self, split: str, loader: Any) -> dict[str, float]:
        """Shares differ in size, so whole outputs are gathered and scored together, never each rank's score."""
        ranks = Ranks.from_trainer(self.trainer)
        decoded, self._decoded = gather_once(ranks, self._decoded, loader), []
        scores = {f"{split}/{name}": score for name, score in ranks.once(lambda: self.scores(decoded)).items()}
        for name, score in scores.items():
            self.log(name, score, prog_bar=name == f"{split}/{self.criterion}", batch_size=1)
        if self.validation.samples and ranks.first and not self.trainer.sanity_checking:
            columns, shown = ["source", "output", "reference"], decoded[: self.validation.samples]
            rows = [[self.tokenizer.decode(example.source), output, example.reference] for example, output, _ in shown]
            Loggers(self.loggers).log_table(f"{split}/samples", columns, rows, step=self.global_step)
            self.latest_samples = [dict(zip(columns, row, strict=True)) for row in rows]
        return scores

    def save_pretrained(self, folder: str | Path, provenance: Options = None, overwrite: bool = False) -> None:
        """Write the model's folder for `specdec.load`. It replaces an earlier one; anything else needs `overwrite`."""
        folder = Path(folder).expanduser().resolve()
        taken = folder.is_file() or (folder.is_dir() and any(folder.iterdir()))
        if taken and not overwrite and model_type(folder) != MODEL_TYPE:
            raise SpecDecError(f"{folder} exists, and is not a model of specdec's. Choose a new folder.")
        if self.global_rank == 0:
            write_folder(folder, self.network, self.generation, self.tokenizer.files, self._provenance(provenance))

    def _provenance(self, more: Options = None) -> dict[str, Any]:
        own = {"updates": self.global_step, "criterion": f"valid/{self.criterion}", "verifier": self.verifier_name}
        return {**own, **plain(more or {}), **self.latest_scores}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        config = folder_config(self.network, self.generation, self._provenance())
        checkpoint[MODEL_KEY] = describe(config, dict(self.network.named_parameters()), self.tokenizer.files)
        checkpoint |= {"scores": self.latest_scores, "total_steps": self._scheduled_steps}
        saved = checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = plain(self.hparams)
        if self.verifier_name and Path(self.verifier_name).exists():  # so that it is found from any working folder
            saved["verifier"] = str(Path(self.verifier_name).absolute())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.latest_scores = checkpoint.get("scores", {})
        self._scheduled_steps = checkpoint.get("total_steps")


class SaveSamples(Callback):
    """Writes the latest table of sample outputs to a file, since not every logger has a place for one."""

    def __init__(self, file: Path) -> None:
        self.file = file

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if module.latest_samples:
            write_record(self.file, {"updates": trainer.global_step, "samples": module.latest_samples}, FORMAT_VERSION)
