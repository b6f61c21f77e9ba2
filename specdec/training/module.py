"""What the verifier's and the drafter's LightningModules share: a true per-token loss, and validation."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from specdec.cluster.ranks import Ranks
from specdec.config.training import OptimisationConfig
from specdec.data.batching import Batch
from specdec.data.datamodule import Example
from specdec.data.tokenizers import Tokenizer
from specdec.decoding.engine import Engine
from specdec.decoding.request import Request
from specdec.errors import SpecDecError
from specdec.models.io.checkpoint import Network
from specdec.storage.records import write_record
from specdec.tracking import log_table
from specdec.training.optimisation import Clipping, learning_rate, make_optimiser

FORMAT_VERSION = 1  # of samples.json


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
    row: Request


class Seq2SeqModule(Clipping):
    """Subclasses say what a batch's summed loss is, what decodes the validation examples, and how that scores.

    Batches, ranks and accumulation steps differ in their number of tokens, so a mean of means would weigh tokens
    unevenly. Losses are summed instead, and the gradient is divided once, by the tokens of the whole update.
    """

    criterion: str  # the validation score by which checkpoints are ranked; higher is better

    def __init__(self, network: Network, optimisation: OptimisationConfig, validation: Validation) -> None:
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
        write_record(Path(self.trainer.default_root_dir) / "samples.json", table, FORMAT_VERSION)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["scores"] = self.latest_scores

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.latest_scores = checkpoint.get("scores", {})

    def configure_optimizers(self) -> Any:
        settings, last_step = self.optimisation, self.trainer.max_steps
        # Under 16-mixed a fused optimiser would leave the gradients scaled.
        optimiser = make_optimiser(self.network, settings, fused=self.trainer.precision != "16-mixed")
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: learning_rate(settings, step, last_step) / settings.learning_rate
        )
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
