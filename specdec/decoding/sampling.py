"""Speculative sampling (Leviathan, Kalman and Matias, 2023): the output is distributed as the verifier's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specdec.decoding.row import Draft, Row
from specdec.decoding.rules import Verdict


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    lenience: float = 1.0

    def propose(self, scores: Tensor, rows: list[Row], wanted: list[bool]) -> tuple[list[int], Tensor | None]:
        q = self.distribution(scores)
        return draw(q, [_uniform(row) if wants else 0.0 for row, wants in zip(rows, wanted, strict=True)]), q

    def verify(self, scores: Tensor, rows: list[Row], draft: Draft) -> list[Verdict]:
        """Keep each token x with probability p(x) / q(x), and correct the first that fails."""
        p = self.distribution(scores)  # (rows, block + 1, vocab)
        width, device = draft.width, p.device
        if not width:
            return [(0, token) for token in draw(p[:, 0], [_uniform(row) for row in rows])]
        tokens = torch.tensor([block + [0] * (width - len(block)) for block in draft.blocks], device=device)
        tokens = tokens[..., None]
        q = draft.distributions
        if q is None:
            q = torch.zeros_like(p[:, :width]).scatter_(2, tokens, 1.0)
        chances = (p.gather(2, tokens) / (self.lenience * q.gather(2, tokens)))[..., 0].tolist()

        kept = [
            next((n for n in range(len(block)) if _uniform(row) >= chance[n]), len(block))
            for row, block, chance in zip(rows, draft.blocks, chances, strict=True)
        ]
        weights = [
            p[index, n] if n == len(block) else self.correction(p[index, n], q[index, n])
            for index, (n, block) in enumerate(zip(kept, draft.blocks, strict=True))
        ]
        return list(zip(kept, draw(torch.stack(weights), [_uniform(row) for row in rows]), strict=True))

    def correction(self, p: Tensor, q: Tensor) -> Tensor:
        """What a rejected token's replacement is drawn from: the part of p that the drafter left uncovered."""
        uncovered = (p - self.lenience * q).clamp_(min=0)
        return torch.where(uncovered.any(), uncovered, p)  # it is empty only when p and q differ by rounding

    def distribution(self, scores: Tensor) -> Tensor:
        """Probabilities after temperature, top-k and top-p, in that order, for drafter and verifier alike."""
        if self.temperature != 1:  # shifted and clamped, so that a tiny temperature cannot overflow
            scores = (scores - scores.amax(-1, keepdim=True)) / max(self.temperature, 1e-30)
        vocab = scores.shape[-1]
        if 0 < self.top_k < vocab:
            scores = scores.masked_fill(scores < scores.topk(self.top_k).values[..., -1:], -torch.inf)
        p = scores.softmax(-1)
        if self.top_p < 1:
            p = p.masked_fill(p < self._nucleus_floor(p), 0)
            p /= p.sum(-1, keepdim=True)
        return p

    def _nucleus_floor(self, p: Tensor) -> Tensor:
        """The probability of the last token that it takes to reach `top_p`."""
        top = p.topk(min(256, p.shape[-1])).values  # usually enough, and far cheaper than a full sort
        if (top.cumsum(-1)[..., -1] < self.top_p).any():
            top = p.sort(descending=True).values
        last = (top.cumsum(-1) < self.top_p).sum(-1, keepdim=True).clamp_(max=top.shape[-1] - 1)
        return top.gather(-1, last)


def draw(weights: Tensor, uniforms: list[float]) -> list[int]:
    """One token from each row of (rows, vocab) weights, by inverting their running sum."""
    precise = torch.float32 if weights.is_mps else torch.float64
    running = weights.cumsum(-1, dtype=precise)
    # Thresholds lie in (0, total], so the first sum to reach one belongs to a token that has some weight.
    shares = torch.tensor([1 - uniform for uniform in uniforms], dtype=precise, device=weights.device)
    tokens = torch.searchsorted(running, shares[:, None] * running[:, -1:])[:, 0]
    return tokens.clamp_(max=weights.shape[-1] - 1).tolist()


def _uniform(row: Row) -> float:
    assert row.random is not None
    return row.random.random()
