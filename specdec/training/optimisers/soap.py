"""One-sided SOAP (Vyas et al., 2024) for the layers' matrices, beside AdamW for all other weights.

SOAP is Adam in the eigenbasis of the gradient's covariance. The basis changes slowly, so a step takes four matrix
products where Muon's takes fifteen. That matters on a CPU, whose batches are small.
"""

from typing import Any

import torch
from torch import Tensor

from specdec.training.optimisers.matrix_steps import ADAMW_STEP, BesideAdamW

_MOMENTUM, _SQUARES, _COVARIANCE = 0.9, 0.95, 0.9  # what each running mean keeps of itself
_EARLY = 100  # updates in which the basis still changes quickly
_REFRESH_EARLY, _REFRESH = 8, 24  # updates from one basis to the next
_USUAL_SIZE = 0.05  # the root mean square of a weight that the learning rate is meant for


class SoapAdamW(BesideAdamW):
    """relative: each row of a matrix, and each other weight, moves in proportion to its size at the start.

    T5 was trained so, and the sizes of its weights differ by a thousand times.
    """

    def __init__(self, matrices: list[Tensor], others: list[Tensor], relative: bool = False, **options: Any) -> None:
        super().__init__(matrices, others, **options)
        self.param_groups[1] |= {"updates": 0, "relative": relative}

    def step_matrices(self, group: dict[str, Any]) -> None:
        updates, group["updates"] = group["updates"], group["updates"] + 1
        for number, weight in enumerate(group["params"]):
            if weight.grad is None:
                continue
            state, gradient, weight.grad = self.state[weight], weight.grad, None
            if group["relative"]:
                state["size"] = _size(weight, 1) if "size" not in state else state["size"]
                gradient *= state["size"]
            tall = len(weight) >= weight.shape[1]  # the basis is that of the shorter side
            refresh = updates < 4 or (updates + number) % (_REFRESH_EARLY if updates < _EARLY else _REFRESH) == 0
            step = _direction(state, gradient.T if tall else gradient, updates < 10 or updates % 2 == 0, refresh)
            step = (step.T if tall else step) * (ADAMW_STEP * step.numel() ** 0.5 / step.norm().clamp(min=1e-20))
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(step * state["size"] if group["relative"] else step, alpha=-group["lr"])

    def step_others(self) -> None:
        weights = self.param_groups[0]["params"] if self.param_groups[1]["relative"] else []
        before = [weight.clone() for weight in weights]
        super().step_others()
        for weight, old in zip(weights, before, strict=True):
            if state := self.state[weight]:
                state["size"] = _size(old, None) if "size" not in state else state["size"]
                weight.copy_(old + (weight - old) * state["size"] * _USUAL_SIZE)


def _size(weight: Tensor, dim: int | None) -> Tensor:
    """The root mean square, over the usual one. A weight that starts at zero has to move too."""
    return (weight.square().mean(dim, keepdim=True).sqrt() / _USUAL_SIZE).clamp(min=0.1)


def _direction(state: dict[str, Tensor], gradient: Tensor, observe: bool, refresh: bool) -> Tensor:
    """For a (rows, at least as many columns) gradient."""
    if "basis" not in state:
        state |= {name: gradient.new_zeros(gradient.shape) for name in ("momentum", "squares")}
        state |= {"covariance": gradient.new_zeros(len(gradient), len(gradient)), "step": gradient.new_zeros(())}
    if observe or "basis" not in state:
        state["covariance"].addmm_(gradient, gradient.T, beta=_COVARIANCE, alpha=1 - _COVARIANCE)
    if refresh or "basis" not in state:
        state["basis"] = _eigenvectors(state["covariance"])
    basis, momentum = state["basis"], state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
    rotated = basis.T @ gradient
    state["squares"].mul_(_SQUARES).addcmul_(rotated, rotated, value=1 - _SQUARES)
    return basis @ (basis.T @ momentum).div_(state["squares"].sqrt().add_(1e-12))


def _eigenvectors(covariance: Tensor) -> Tensor:
    """The solver may fail to converge on a matrix of tiny values, or with rows of zeros."""
    scaled = (covariance / covariance.diagonal().mean().clamp(min=1e-30)).float().nan_to_num_(0, 0, 0)
    scaled.diagonal().add_(1e-6)
    return torch.linalg.eigh(scaled)[1].to(covariance.dtype)
