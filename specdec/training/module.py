"""What the verifier's and the drafter's LightningModules share: the optimiser, and a true per-token loss."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning import LightningModule
from torch import Tensor
from torch.nn.functional import cross_entropy

from specdec.data.batching import Batch
from specdec.data.datamodule import Example
from specdec.data.tokenizers import Tokenizer
from specdec.decoding.engine import Engine
from specdec.decoding.row import Row
from specdec.errors import SpecDecError, unknown
from specdec.models.checkpoint import Network
from specdec.ranks import Ranks
from specdec.storage.records import write_record
from specdec.tracking import log_table
from specdec.training.muon import MuonAdamW

OPTIMISERS = ("adamw", "muon")
SCHEDULES = ("inverse_sqrt", "linear")
_INITIAL_RATE = 1e-7
_SAMPLES_VERSION = 1


@dataclass(frozen=True)
class Optimisation:
    optimiser: str
    learning_rate: float
    warmup_steps: int
    schedule: str  # after the warm-up; "linear" reaches zero at the last step
    betas: list[float]
    epsilon: float
    weight_decay: float
    label_smoothing: float
    tokens_per_update: int | None = None

    def __post_init__(self) -> None:
        if self.optimiser not in OPTIMISERS:
            raise unknown("optimiser", self.optimiser, OPTIMISERS)
        if self.schedule not in SCHEDULES:
            raise unknown("schedule", self.schedule, SCHEDULES)
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise SpecDecError("optimisation.betas must be two numbers in [0, 1), as in [0.9,0.98].")
        if self.learning_rate <= 0 or self.warmup_steps < 0 or not 0 <= self.label_smoothing < 1:
            raise SpecDecError(
                "optimisation needs a learning_rate above 0, warmup_steps of 0 or more, and label_smoothing in [0, 1)."
            )
        if self.tokens_per_update is not None and self.tokens_per_update < 1:
            raise SpecDecError(f"optimisation.tokens_per_update must be at least 1, not {self.tokens_per_update}.")

    def batches(self, most_tokens: int, ranks: int) -> tuple[int, int]:
        """How many batches each rank accumulates to make up `tokens_per_update`, and the tokens of each."""
        assert self.tokens_per_update is not None
        accumulated = -(-self.tokens_per_update // (most_tokens * ranks))
        return accumulated, max(1, self.tokens_per_update // (accumulated * ranks))

    def rate(self, step: int, last_step: int) -> float:
        if step < self.warmup_steps:
            return _INITIAL_RATE + (self.learning_rate - _INITIAL_RATE) * step / self.warmup_steps
        if self.schedule == "inverse_sqrt":
            return self.learning_rate * (max(self.warmup_steps, 1) / max(step, 1)) ** 0.5
        return self.learning_rate * max(last_step - step, 0) / max(last_step - self.warmup_steps, 1)


@dataclass(frozen=True)
class Validation:
    """How a model is validated: by really decoding, shared over the ranks."""

    tokenizer: Tokenizer
    ranks: Ranks
    settings: dict[str, Any]  # those of `generate`
    samples: int


class Decoded(NamedTuple):
    example: Example
    output: str
    row: Row


class Seq2SeqModule(LightningModule):
    """Subclasses say what a batch's summed loss is, what decodes the validation examples, and how that scores.

    Batches, ranks and accumulation steps differ in their number of tokens, so a mean of means would weigh tokens
    unevenly. Losses are summed instead, and the gradient is divided once, by the tokens of the whole update.
    """

    criterion: str  # the validation score by which checkpoints are ranked; higher is better

    def __init__(self, network: Network, optimisation: Optimisation, validation: Validation) -> None:
        super().__init__()
        self.network, self.optimisation, self.validation = network.train(), optimisation, validation
        self.latest_scores: dict[str, float] = {}
        self._update: list[Tensor] = []  # (loss, its weight, target tokens) of each batch since the last update
        self._update_began = 0.0
        self._decoded: list[Decoded] = []

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss summed over tokens, and their number."""
        raise NotImplementedError

    def engine(self) -> Engine:
        raise NotImplementedError

    def scores(self, decoded: list[Decoded]) -> dict[str, float]:
        raise NotImplementedError

    def token_losses(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Label-smoothed cross-entropy for (tokens, width): the output layer runs only where there is a loss."""
        smoothing = self.optimisation.label_smoothing
        return cross_entropy(self.network.logits(hidden), labels, reduction="none", label_smoothing=smoothing)

    def training_step(self, batch: Batch) -> Tensor:
        if not self._update:
            self._update_began = time.perf_counter()
        torch.manual_seed(batch["seed"])
        loss, tokens = self.loss(batch)
        self._update.append(torch.stack([loss.detach(), tokens, batch["target_lengths"].sum()]))
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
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

    def validation_step(self, examples: list[Example]) -> None:
        """Decode under a tight length limit, since a half-trained model often never stops."""
        engine = self.engine()
        settings = engine.settings(self.validation.settings)
        rows = engine.generate([example.source for example in examples], settings, margin=10)
        for example, row in zip(examples, rows, strict=True):
            self._decoded.append(Decoded(example, self.validation.tokenizer.decode(row.tokens), row))

    def on_validation_epoch_end(self) -> None:
        ranks = self.validation.ranks
        # Shares differ in size, so whole outputs are gathered and scored together, never each rank's score.
        decoded = [one for share in ranks.gather(self._decoded) for one in share]
        self._decoded = []
        scores = ranks.once(lambda: self.scores(decoded))
        self.latest_scores = {f"valid/{name}": score for name, score in scores.items()}
        for name, score in self.latest_scores.items():
            self.log(name, score, prog_bar=name == f"valid/{self.criterion}", batch_size=1)
        if self.validation.samples and ranks.first and not self.trainer.sanity_checking:
            self._show(decoded[: self.validation.samples])

    def _show(self, samples: list[Decoded]) -> None:
        """The table goes to a file too, since not every logger has a place for one."""
        columns, decode = ["source", "output", "reference"], self.validation.tokenizer.decode
        rows = [[decode(example.source), output, example.reference] for example, output, _ in samples]
        log_table(self.logger, "valid/samples", columns, rows, step=self.global_step)
        table = {"updates": self.global_step, "samples": [dict(zip(columns, row, strict=True)) for row in rows]}
        write_record(Path(self.trainer.default_root_dir) / "samples.json", table, _SAMPLES_VERSION)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["scores"] = self.latest_scores

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.latest_scores = checkpoint.get("scores", {})

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        # Under mixed precision Lightning refuses to clip for a fused optimiser, even with no scaler in play.
        if gradient_clip_val:
            self.trainer.precision_plugin.clip_grad_by_norm(optimizer, gradient_clip_val)

    def configure_optimizers(self) -> Any:
        settings, last_step = self.optimisation, self.trainer.max_steps
        options: dict[str, Any] = {
            "lr": settings.learning_rate,
            "betas": tuple(settings.betas),
            "eps": settings.epsilon,
            "weight_decay": settings.weight_decay,
            "fused": self.trainer.precision != "16-mixed",  # there it would leave the gradients scaled
        }
        if settings.optimiser == "muon":
            layers = (module for module in self.modules() if isinstance(module, torch.nn.Linear))
            matrices: list[Tensor] = [layer.weight for layer in layers if layer is not self.network.output]
            others: list[Tensor] = [weight for weight in self.parameters() if weight not in set(matrices)]
            optimizer: torch.optim.Optimizer = MuonAdamW(matrices, others, **options)
        else:
            optimizer = torch.optim.AdamW(self.parameters(), **options)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: settings.rate(step, last_step) / settings.learning_rate
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
