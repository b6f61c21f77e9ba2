"""A new loss for the drafter: focal loss, which spends less on the tokens that the drafter already gets right.

python run.py experiment=toy_verifier
python run.py --config-dir=examples/conf experiment=focal_loss
"""

from typing import Any

from torch import Tensor

from specdec.training import DrafterModule


class FocalDrafter(DrafterModule):
    def __init__(self, gamma: float = 2.0, **options: Any) -> None:
        super().__init__(**options)
        self.gamma = gamma

    def token_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """(tokens, vocab) and (tokens,) -> (tokens,). The module takes their mean over batches and ranks."""
        log_right = logits.log_softmax(-1).gather(1, labels[:, None])[:, 0]
        return -((1 - log_right.exp()) ** self.gamma) * log_right
