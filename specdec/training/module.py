"""What the verifier's and the drafter's LightningModules share: the optimiser, and a true per-token loss."""

from dataclasses import dataclass
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from torch.nn.functional import cross_entropy

from specdec.data.batching import Batch
from specdec.data.datamodule import Example
from specdec.decoding.engine import Engine
from specdec.decoding.row import Row
from specdec.errors import SpecDecError, unknown
from specdec.models.checkpoint import Network
from specdec.training.muon import MuonAdamW

OPTIMISERS = ("adamw", "muon")
SCHEDULES = ("inverse_sqrt", "linear")
_INITIAL_RATE = 1e-7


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

    def rate(self, step: int, last_step: int) -> float:
        if step < self.warmup_steps:
            return _INITIAL_RATE + (self.learning_rate - _INITIAL_RATE) * step / self.warmup_steps
        if self.schedule == "inverse_sqrt":
            return self.learning_rate * (max(self.warmup_steps, 1) / max(step, 1)) ** 0.5
        return self.learning_rate * max(last_step - step, 0) / max(last_step - self.warmup_steps, 1)


class Seq2SeqModule(LightningModule):
    """Subclasses say what a batch's summed loss is, what decoding a validation chunk counts, and what that means.

    Batches, ranks and accumulation steps differ in their number of tokens, so a mean of means would weigh tokens
    unevenly. Losses are summed instead, and the gradient is divided once, by the tokens of the whole update.
    """

    def __init__(self, network: Network, optimisation: Optimisation) -> None:
        super().__init__()
        self.network, self.optimisation = network.train(), optimisation
        self._update: list[Tensor] = []  # (loss, tokens) of each batch since the last optimiser step
        self._counts: list[list[int]] = []

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss summed over tokens, and their number."""
        raise NotImplementedError

    def count(self, examples: list[Example]) -> list[int]:
        """Decode `examples`, of which there may be none, and return counts that can be added up."""
        raise NotImplementedError

    def scores(self, counts: list[int]) -> dict[str, float]:
        raise NotImplementedError

    @staticmethod
    def decode(engine: Engine, examples: list[Example], block_size: int = 0) -> list[Row]:
        """Decode greedily under a tight length limit, since a half-trained model often never stops."""
        settings = engine.settings({"block_size": block_size, "batch_size": 128})
        return engine.generate([example.source for example in examples], settings, margin=10)

    def token_losses(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Label-smoothed cross-entropy for (tokens, width): the output layer runs only where there is a loss."""
        smoothing = self.optimisation.label_smoothing
        return cross_entropy(self.network.logits(hidden), labels, reduction="none", label_smoothing=smoothing)

    def training_step(self, batch: Batch) -> Tensor:
        torch.manual_seed(batch["seed"])
        loss, tokens = self.loss(batch)
        self._update.append(torch.stack([loss.detach(), tokens]))
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        loss, tokens = self._sum_over_ranks(torch.stack(self._update).sum(0))
        self._update.clear()
        # Lightning has averaged the summed gradients over accumulation steps and ranks.
        scale = self.trainer.accumulate_grad_batches * self.trainer.world_size / tokens
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(scale)
        self.log("train/loss", loss / tokens, prog_bar=True)
        self.log("train/learning_rate", optimizer.param_groups[0]["lr"])

    def validation_step(self, examples: list[Example]) -> None:
        self._counts.append(self.count(examples))

    def on_validation_epoch_end(self) -> None:
        counts = self._sum_over_ranks(torch.tensor(self._counts, device=self.device).sum(0))
        self._counts.clear()
        for name, score in self.scores(counts.tolist()).items():
            self.log(f"valid/{name}", score, prog_bar=True, sync_dist=True)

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

    def _sum_over_ranks(self, values: Tensor) -> Tensor:
        return torch.as_tensor(self.trainer.strategy.reduce(values, reduce_op="sum"))
