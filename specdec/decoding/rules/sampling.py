"""Speculative sampling (Leviathan, Kalman and Matias, 2023): the output is distributed as the verifier's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specdec.decoding.request import Draft, Request, Verdict
from specdec.models.devices import upload


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    lenience: float = 1.0

    def propose(self, scores: Tensor, rows: list[Request], wanted: list[bool]) -> tuple[Tensor, Tensor | None]:
        q = self.distribution(scores)
        return draw(q, _uniforms(rows, list(map(int, wanted)), scores.device))[:, 0], q

    def verify(self, scores: Tensor, rows: list[Request], draft: Draft) -> list[Verdict]:
        """Keep each token x with probability p(x) / q(x), and correct the first that fails."""
        p, device = self.distribution(scores), scores.device  # (rows, block + 1, vocab)
        sizes = list(map(len, draft.blocks))
        uniforms = _uniforms(rows, [size + 1 for size in sizes], device)
        if not draft.width:
            return [(0, token) for token in draw(p[:, 0], uniforms)[:, 0].tolist()]
        tokens = draft.tokens(device)[..., None]
        q = draft.distributions
        if q is None:
            q = torch.zeros_like(p[:, :-1]).scatter_(2, tokens, 1.0)
        kept = draft.passed(uniforms[:, 1:] < (p.gather(2, tokens) / (self.lenience * q.gather(2, tokens)))[..., 0])

        each, at = torch.arange(len(rows), device=device), kept[:, 0]
        whole = kept == upload(sizes, device)[:, None]
        p, q = p[each, at], q[each, at.clamp(max=draft.width - 1)]
        weights = torch.where(whole, p, self.correction(p, q))
        table = draft.read(kept, draw(weights, uniforms[:, :1]))
        return [(min(count, len(block)), token) for (count, token), block in zip(table, draft.blocks, strict=True)]

    def correction(self, p: Tensor, q: Tensor) -> Tensor:
        """What a rejected token's replacement is drawn from: the part of p that the drafter left uncovered."""
        uncovered = (p - self.lenience * q).clamp_(min=0)
        # It is empty only when p and q differ by rounding.
        return torch.where(uncovered.amax(-1, keepdim=True) > 0, uncovered, p)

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
        # These are usually enough, and on a CPU far cheaper than a full sort. A GPU would have to be asked.
        top = p.topk(min(256, p.shape[-1])).values if p.is_cpu else None
        if top is None or (top.cumsum(-1)[..., -1] < self.top_p).any():
            top = p.sort(descending=True).values
        last = (top.cumsum(-1) < self.top_p).sum(-1, keepdim=True).clamp_(max=top.shape[-1] - 1)
        return top.gather(-1, last)


def draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """(rows, 1): a token from each row of (rows, vocab) weights, by inverting their running sum."""
    running = weights.cumsum(-1, dtype=uniforms.dtype)
    # Thresholds lie in (0, total], so the first sum to reach one belongs to a token that has some weight.
    return torch.searchsorted(running, (1 - uniforms) * running[:, -1:]).clamp_(max=weights.shape[-1] - 1)


def _uniforms(rows: list[Request], counts: list[int], device: torch.device) -> Tensor:
    """(rows, most): each row takes its count from its own stream, so its neighbours cannot shift that stream."""
    most, drawn = max(1, *counts), []
    for row, count in zip(rows, counts, strict=True):
        assert row.random is not None
        drawn.append(row.random.random(count).tolist() + [0.0] * (most - count))
    return upload(drawn, device, torch.float32 if device.type == "mps" else torch.float64)
