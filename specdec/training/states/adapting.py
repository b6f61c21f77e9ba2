"""Training a drafter on a frozen verifier's stored states, against the clock."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from specdec.config.adapt import AdaptConfig
from specdec.console import progress
from specdec.data.batching import reseed
from specdec.data.prefetch import prefetched
from specdec.data.states import Example, StateBatch, StateStore
from specdec.decoding.drafters.states import reading_drafter
from specdec.evaluation.advice import Point
from specdec.evaluation.replay import replayed_tokens_per_round
from specdec.models.devices import fused_attention, is_host
from specdec.models.drafters.states import BlockwiseHeads, StateBlock, StateReader, StateStepper
from specdec.models.io.lightning import MODEL_KEY, describe
from specdec.models.transformer import Transformer
from specdec.training.module import on_host
from specdec.training.optimisation import Clipping, matrices_and_others
from specdec.training.optimisers.muon import MuonAdamW
from specdec.training.optimisers.soap import SoapAdamW
from specdec.training.soft_targets import Scorer, draw_candidates, scorer, soft_losses
from specdec.training.states.guesses import Guesses, Lesson, block_states, later_states, lesson_of, next_states, real

log = logging.getLogger(__name__)

_COVERAGE = 0.997
_LONGEST_SHORTLIST = 8192
_WARM_UP, _COOL_DOWN = 0.01, 0.8  # shares of the run, at its start and its end
_CONFIDENCE = 0.2  # the weight of the confidence head's loss
_POINTS = 8  # of the learning curve, at most ...
_SECONDS_A_POINT = 60  # ... and no closer together than this


def choose_shortlist(counts: Tensor, size: int | None) -> Tensor:
    """The ids of the most frequent tokens."""
    ordered, ids = counts.sort(descending=True, stable=True)
    enough = int((ordered.cumsum(0) < _COVERAGE * ordered.sum()).sum()) + 1
    return ids[: size or min(-(-enough // 32) * 32, _LONGEST_SHORTLIST)].sort().values


@torch.no_grad()
def fit_to_verifier(network: StateReader, shortlist: Tensor, verifier: Transformer, store: StateStore) -> None:
    sample = torch.cat([batch["states"][real(batch)] for batch in islice(store.batches(512, seed=0), 32)])
    network.shortlist.copy_(shortlist)
    network.mean.copy_(sample.mean(0))
    network.deviation.copy_(sample.std(0).clamp(min=1e-3 * float(sample.std()) + 1e-12))
    network.borrow_output(verifier)


class StoredStates(LightningDataModule):
    def __init__(self, store: StateStore, batch_tokens: int, seed: int) -> None:
        super().__init__()
        self.store, self.batch_tokens, self.seed = store, batch_tokens, seed

    def train_dataloader(self) -> Iterator[StateBatch]:
        assert self.trainer is not None
        batches = self.store.batches(self.batch_tokens, self.seed, self.trainer.global_step)
        yield from prefetched(batches, self.trainer.strategy.root_device)


class AdaptModule(Clipping):
    """The learning rate follows the share of `seconds`, or of the trainer's steps, that has been used up.

    counts: how often the verifier wrote each token of its vocabulary, by which candidates are drawn.
    """

    embedding: Tensor
    counts: Tensor

    def __init__(
        self,
        network: StateReader,
        verifier: Transformer,
        options: AdaptConfig,
        learning_rate: float,
        weight_decay: float,
        seconds: float,
        counts: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.network, self.options = network.train(), options
        self.learning_rate, self.weight_decay, self.seconds = learning_rate, weight_decay, seconds
        self.register_buffer("embedding", verifier.embedding.detach(), persistent=False)
        counts = torch.zeros(len(self.embedding)) if counts is None else counts
        self.register_buffer("counts", counts[network.shortlist].float(), persistent=False)
        self._frozen = (verifier,)  # inside a tuple it is no submodule
        self.watched: tuple[list[Example], list[Example]] | None = None  # held-out examples, and some that it trains on
        self.curve: list[Point] = []
        self._losses: deque[Tensor] = deque(maxlen=50)  # of the latest updates
        self.spent = 0.0  # seconds, over all runs so far
        self._tokens: Tensor | int = 0  # counted on the device
        self.shows_progress = True
        self.model_config: dict[str, Any] | None = None  # with it, a checkpoint opens as the drafter
        self._clock, self._bar = 0.0, ExitStack()

    @property
    def progress(self) -> float:
        return max(self.spent / self.seconds, self.global_step / self.trainer.max_steps)

    @property
    def tokens(self) -> int:
        """Those that it has trained on, over all runs so far."""
        return int(self._tokens)

    def training_step(self, batch: StateBatch) -> Tensor:
        network, options = self.network, self.options
        reseed(batch["seed"], self.device)
        written = torch.zeros(len(self.embedding), dtype=torch.bool, device=self.device)
        written = written.index_fill_(0, batch["tokens"].flatten(), True)[network.shortlist]
        score = scorer(network.output, draw_candidates(self.counts, written, options.candidates))
        lesson = lesson_of(network, batch, self.embedding)
        with fused_attention():
            guesses, places, weights, outputs = self._guess(lesson, score)

        truth = lesson.states.flatten(0, 1)
        with torch.no_grad():
            wanted = (score(truth) / options.temperature).softmax(-1)[places]
        logits = score(guesses)
        losses = soft_losses(logits, wanted, guesses, truth[places], options.regression)
        if isinstance(network, StateBlock):
            right = (logits.max(-1).indices == wanted.max(-1).indices).float()
            odds = network.confidence(outputs)[:, 0].float()
            losses = losses + _CONFIDENCE * binary_cross_entropy_with_logits(odds, right, reduction="none")
        loss = torch.where(weights > 0, losses * weights, 0).sum() / weights.sum().clamp(min=1e-6)
        self._tokens = self._tokens + batch["lengths"].sum()
        self._losses.append(loss.detach())
        self.log("train/loss", loss.detach(), prog_bar=is_host(self.device))  # a bar's figures are read every batch
        return loss

    def _guess(self, lesson: Lesson, score: Scorer) -> Guesses:
        network, options = self.network, self.options
        if isinstance(network, StateStepper):
            return next_states(network, lesson, options.own_states * (self.progress > 0.5))
        if isinstance(network, StateBlock):
            return block_states(network, lesson, options, options.glancing * (1 - self.progress), score)
        assert isinstance(network, BlockwiseHeads)
        return later_states(network, lesson)

    def _add_point(self) -> None:
        """Draft for the watched examples in real rounds, and tell the user."""
        if self.watched is None or not self._losses:
            return
        drafter = reading_drafter(self.network.eval(), self._frozen[0].to(self.device))
        moved = ([Example(e.to(self.device), s.to(self.device), t) for e, s, t in own] for own in self.watched)
        figures = [replayed_tokens_per_round(drafter, own, drafter.block_size, len(self.embedding)) for own in moved]
        self.network.train()
        self.curve.append(point := Point(min(self.progress, 1), *figures))
        log.info(
            "%3.0f%%, update %s: loss %.3f; tokens a round %.2f held out, %.2f trained on",
            *(100 * point.progress, f"{self.global_step:,}", torch.stack([*self._losses]).mean().item(), *figures),
        )
        for logger in self.loggers:
            logger.log_metrics({"valid/replayed_tokens_per_round": point.held_out}, self.global_step)

    def on_train_start(self) -> None:
        self._clock = time.monotonic()
        bar = progress("Training (seconds)", int(self.seconds), int(self.spent), hidden=not self.shows_progress)
        self._advance = self._bar.enter_context(bar)

    def on_train_end(self) -> None:
        self._bar.close()
        self._add_point()

    def on_train_batch_start(self, batch: StateBatch, batch_idx: int) -> int | None:
        now = time.monotonic()
        self._advance(int(self.spent + now - self._clock) - int(self.spent))
        self.spent, self._clock = self.spent + now - self._clock, now
        if self.progress >= 1 and self.global_step:
            self.trainer.should_stop = True
            return -1
        apart = max(1 / _POINTS, min(_SECONDS_A_POINT / self.seconds, 1 / 2))
        if (self.curve[-1].progress if self.curve else 0) + apart <= self.progress < 1 - apart / 3:
            self._add_point()
        share = max(0.0, min(0.05 + self.progress / _WARM_UP, 1, (1 - self.progress) / _COOL_DOWN))
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.learning_rate * share
        self.log("train/learning_rate", on_host(self.learning_rate * share))
        self.log("train/progress", on_host(self.progress))
        return None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= {"spent": self.spent, "tokens": self.tokens, "curve": [list(point) for point in self.curve]}
        if self.model_config:
            checkpoint[MODEL_KEY] = describe(self.model_config, self.network.own_weights())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.spent, self._tokens = checkpoint["spent"], checkpoint["tokens"]
        self.curve = [Point(*point) for point in checkpoint.get("curve", ())]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        weights = [weight for weight in self.network.parameters() if weight.requires_grad]
        kind = SoapAdamW if self.options.optimiser == "soap" else MuonAdamW
        rates: dict[str, Any] = {"lr": self.learning_rate, "betas": (0.9, 0.98), "weight_decay": self.weight_decay}
        return kind(*matrices_and_others(weights, self.network), **rates)
