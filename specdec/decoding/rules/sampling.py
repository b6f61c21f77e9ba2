"""Speculative sampling (Leviathan, Kalman and Matias, 2023): the output is distributed as the verifier's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specdec.decoding.rules.base import Block


@dataclass(frozen=True)
class RejectionSampling:
    """Keeps each token x with probability p(x) / q(x), and corrects the first that fails."""

    lenience: float = 1.0

    def verify(self, logits: Tensor, block: Block) -> tuple[Tensor, Tensor]:
        tokens, sizes, q, uniforms = block
        assert uniforms is not None
        p, size = logits.softmax(-1), tokens.shape[1]  # (batch, size + 1, vocab)
        if not size:
            return tokens.bool(), draw(p[:, 0], uniforms)
        drafted = tokens[..., None]
        if q is None:
            q = torch.zeros_like(p[:, :-1]).scatter_(2, drafted, 1.0)
        passes = uniforms[:, 1:] < (p.gather(2, drafted) / (self.lenience * q.gather(2, drafted)))[..., 0]

        # Only the token after what is kept has to be drawn.
        each, kept = torch.arange(len(p), device=p.device), passes.cumprod(1).sum(1).minimum(sizes)
        p, q = p[each, kept], q[each, kept.clamp(max=size - 1)]
        drawn = draw(torch.where((kept == sizes)[:, None], p, self.correction(p, q)), uniforms[:, :1])
        return passes, torch.cat([tokens, drawn], dim=1).scatter_(1, kept[:, None], drawn)

    def correction(self, p: Tensor, q: Tensor) -> Tensor:
        """What a rejected token's replacement is drawn from: the part of p that the drafter left uncovered."""
        uncovered = (p - self.lenience * q).clamp_(min=0)
        # It is empty only when p and q differ by rounding.
        return torch.where(uncovered.amax(-1, keepdim=True) > 0, uncovered, p)


def draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """(batch, 1): a token from each row of (batch, vocab) weights, by inverting their running sum."""
    running = weights.cumsum(-1, dtype=uniforms.dtype)
    # Thresholds lie in (0, total], so the first sum to reach one belongs to a token that has some weight.
    return torch.searchsorted(running, (1 - uniforms) * running[:, -1:]).clamp_(max=weights.shape[-1] - 1)
