"""Training a drafter on a frozen verifier's stored states, against the clock."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.nn.functional import cross_entropy, embedding, pad, smooth_l1_loss

from specdec.config.adapt import AdaptConfig
from specdec.console import progress
from specdec.data.batching import reseed
from specdec.data.prefetch import prefetched
from specdec.data.states import StateBatch, StateStore
from specdec.models.devices import fused_attention, is_host
from specdec.models.drafters.states import BlockwiseHeads, StateReader, StateStepper
from specdec.models.io.lightning import MODEL_KEY, describe
from specdec.models.transformer import Transformer
from specdec.training.module import on_host
from specdec.training.muon import MuonAdamW
from specdec.training.optimisation import Clipping
from specdec.training.positions import Positions

_COVERAGE = 0.997
_LONGEST_SHORTLIST = 8192
_WARM_UP, _COOL_DOWN = 0.01, 0.8  # shares of the run, at its start and its end

_Guesses = tuple[Tensor, Tensor, Positions]  # guessed and true states, both (positions, width), and which count


def choose_shortlist(counts: Tensor, size: int | None) -> Tensor:
    """The ids of the most frequent tokens."""
    ordered, ids = counts.sort(descending=True, stable=True)
    enough = int((ordered.cumsum(0) < _COVERAGE * ordered.sum()).sum()) + 1
    return ids[: size or min(-(-enough // 32) * 32, _LONGEST_SHORTLIST)].sort().values


@torch.no_grad()
def fit_to_verifier(network: StateReader, shortlist: Tensor, verifier: Transformer, store: StateStore) -> None:
    sample = torch.cat([batch["states"][_real(batch)] for batch in islice(store.batches(512, seed=0), 32)])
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
    """The learning rate follows the share of `seconds`, or of the trainer's steps, that has been used up."""

    embedding: Tensor

    def __init__(
        self,
        network: StateStepper | BlockwiseHeads,
        verifier: Transformer,
        options: AdaptConfig,
        learning_rate: float,
        weight_decay: float,
        seconds: float,
    ) -> None:
        super().__init__()
        self.network, self.options = network.train(), options
        self.learning_rate, self.weight_decay, self.seconds = learning_rate, weight_decay, seconds
        self.register_buffer("embedding", verifier.embedding.detach(), persistent=False)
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
        states = network.standard(batch["states"])
        if isinstance(network, StateStepper):
            with fused_attention():
                guesses, truth, scored = self._next_states(network, batch, states)
        else:
            guesses, truth, scored = self._later_states(network, batch, states)
        with torch.no_grad():
            wanted = (network.logits(truth) / options.temperature).softmax(-1)
        loss = scored.total(cross_entropy(network.logits(guesses), wanted, reduction="none"))
        error = scored.total(smooth_l1_loss(guesses.float(), truth, reduction="none").sum(1))
        count = scored.real.sum()
        loss = (loss + options.regression * error / truth.shape[1]) / count.clamp(min=1)
        self._tokens = self._tokens + count
        self.log("train/loss", loss.detach(), prog_bar=is_host(self.device))  # a bar's figures are read every batch
        return loss

    def _next_states(self, network: StateStepper, batch: StateBatch, states: Tensor) -> _Guesses:
        memory = network.remember(batch["encoded"], batch["source_lengths"]) if network.shape.cross else None
        embedded, known = embedding(batch["tokens"][:, :-1], self.embedding), states
        if self.options.own_states and self.progress > 0.5:
            # Past a block's first token the drafter reads its own guesses, so in the end it trains on some too.
            with torch.no_grad():
                guessed = network(_one_later(states), embedded, memory).float()
            torch.clear_autocast_cache()  # weights cast without gradients must not be used again with them
            known = torch.where(torch.rand_like(states[..., :1]) < self.options.own_states, guessed, states)
        scored = Positions(_real(batch))
        return scored(network(_one_later(known), embedded, memory)), scored(states), scored

    def _later_states(self, network: BlockwiseHeads, batch: StateBatch, states: Tensor) -> _Guesses:
        """One head at each position, drawn at random: the output layer is the cost, and it runs once a position."""
        grid = torch.meshgrid([torch.arange(size, device=self.device) for size in states.shape[:2]], indexing="ij")
        rows, places = map(Positions(_real(batch)), grid)
        heads = torch.randint_like(places, network.shape.block_size)
        scored = Positions(places + heads + 1 < batch["lengths"][rows])
        rows, places, heads = map(scored, (rows, places, heads))
        each, later = torch.arange(len(rows), device=self.device), (places + heads + 1).clamp(max=states.shape[1] - 1)
        return network(states[rows, places])[each, heads], states[rows, later], scored

    def on_train_start(self) -> None:
        self._clock = time.monotonic()
        bar = progress("Training (seconds)", int(self.seconds), int(self.spent), hidden=not self.shows_progress)
        self._advance = self._bar.enter_context(bar)

    def on_train_end(self) -> None:
        self._bar.close()

    def on_train_batch_start(self, batch: StateBatch, batch_idx: int) -> int | None:
        now = time.monotonic()
        self._advance(int(self.spent + now - self._clock) - int(self.spent))
        self.spent, self._clock = self.spent + now - self._clock, now
        if self.progress >= 1 and self.global_step:
            self.trainer.should_stop = True
            return -1
        share = max(0.0, min(0.05 + self.progress / _WARM_UP, 1, (1 - self.progress) / _COOL_DOWN))
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.learning_rate * share
        self.log("train/learning_rate", on_host(self.learning_rate * share))
        self.log("train/progress", on_host(self.progress))
        return None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= {"spent": self.spent, "tokens": self.tokens}
        if self.model_config:
            checkpoint[MODEL_KEY] = describe(self.model_config, self.network.own_weights())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.spent, self._tokens = checkpoint["spent"], checkpoint["tokens"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trained = {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}
        matrices: list[Tensor] = [w for name, w in trained.items() if w.dim() == 2 and "relative" not in name]
        others: list[Tensor] = [weight for weight in trained.values() if weight not in set(matrices)]
        return MuonAdamW(matrices, others, lr=self.learning_rate, betas=(0.9, 0.98), weight_decay=self.weight_decay)


def _real(batch: StateBatch) -> Tensor:
    return torch.arange(batch["states"].shape[1], device=batch["lengths"].device) < batch["lengths"][:, None]


def _one_later(states: Tensor) -> Tensor:
    return pad(states[:, :-1], (0, 0, 1, 0))
