"""What Muon and SOAP share. Lightning drives one optimiser, so each includes the AdamW for all other weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

ADAMW_STEP = 0.2  # the usual root mean square of an AdamW step; matching it lets both share a learning rate


class BesideAdamW(torch.optim.AdamW):
    def __init__(self, matrices: list[Tensor], others: list[Tensor], **options: Any) -> None:
        super().__init__([{"params": others}, {"params": matrices}], **options)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            self.step_matrices(self.param_groups[1])
            self.step_others()
        return loss

    def step_matrices(self, group: dict[str, Any]) -> None:
        """It must take their gradients away, and leave a `step` in each one's state, which AdamW expects to load."""
        raise NotImplementedError

    def step_others(self) -> None:
        super().step()
