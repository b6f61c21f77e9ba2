"""How weights are updated: the batches of an update, the optimiser and its schedule, and clipping."""

from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from specdec.config.training import OptimisationConfig
from specdec.models.io.checkpoint import Network
from specdec.training.muon import MuonAdamW

_INITIAL_RATE = 1e-7


def accumulation(tokens_per_update: int, most_tokens: int, ranks: int) -> tuple[int, int]:
    """How many batches each rank accumulates to make up an update, and the tokens of each."""
    accumulated = -(-tokens_per_update // (most_tokens * ranks))
    return accumulated, max(1, tokens_per_update // (accumulated * ranks))


def learning_rate(settings: OptimisationConfig, step: int, last_step: int) -> float:
    peak, warmup = settings.learning_rate, settings.warmup_steps
    if step < warmup:
        return _INITIAL_RATE + (peak - _INITIAL_RATE) * step / warmup
    if settings.schedule == "inverse_sqrt":
        return peak * (max(warmup, 1) / max(step, 1)) ** 0.5
    return peak * max(last_step - step, 0) / max(last_step - warmup, 1)


def make_optimiser(network: Network, settings: OptimisationConfig, fused: bool) -> torch.optim.Optimizer:
    options: dict[str, Any] = {
        "lr": settings.learning_rate,
        "betas": tuple(settings.betas),
        "eps": settings.epsilon,
        "weight_decay": settings.weight_decay,
        "fused": fused,
    }
    if settings.optimiser == "adamw":
        return torch.optim.AdamW(network.parameters(), **options)
    layers = (module for module in network.modules() if isinstance(module, nn.Linear))
    matrices: list[Tensor] = [layer.weight for layer in layers if layer is not network.output]
    others: list[Tensor] = [weight for weight in network.parameters() if weight not in set(matrices)]
    return MuonAdamW(matrices, others, **options)


class Clipping(LightningModule):
    """Under mixed precision Lightning refuses to clip for a fused optimiser, even with no scaler in play."""

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if gradient_clip_val:
            self.trainer.precision_plugin.clip_grad_by_norm(optimizer, gradient_clip_val)
