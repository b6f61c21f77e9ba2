"""Rules decide how much of a block to keep. Here are the two greedy ones; `sampling.py` has the third."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from specdec.decoding.request import Draft, Request, Verdict


class Rule(Protocol):
    def propose(self, scores: Tensor, rows: list[Request], wanted: list[bool]) -> tuple[Tensor, Tensor | None]:
        """Choose a drafter's next token from its (rows, vocab) scores, for the rows that want one.

        Also returns the distributions that they were drawn from, unless they were certain.
        """

    def verify(self, scores: Tensor, rows: list[Request], draft: Draft) -> list[Verdict]:
        """Judge each block by the verifier's (rows, block + 1, vocab) scores."""


class Strict:
    """Keep drafted tokens for as long as they are the verifier's best. This is exactly greedy decoding."""

    def propose(self, scores: Tensor, rows: list[Request], wanted: list[bool]) -> tuple[Tensor, Tensor | None]:
        return best_tokens(scores), None

    def verify(self, scores: Tensor, rows: list[Request], draft: Draft) -> list[Verdict]:
        verdicts = []
        for block, best in zip(draft.blocks, best_tokens(scores).tolist(), strict=True):
            kept = next((n for n, token in enumerate(block) if token != best[n]), len(block))
            verdicts.append((kept, best[kept]))
        return verdicts


class Relaxed(Strict):
    """Spec-Verification: also keep a token that is among the top β, and within τ of the best."""

    def __init__(self, beta: int, tau: float) -> None:
        self.beta, self.tau = beta, tau

    def verify(self, scores: Tensor, rows: list[Request], draft: Draft) -> list[Verdict]:
        # Scores differ as log-probabilities do, so there is no need to normalise them.
        table = scores.numpy()
        verdicts = []
        for row, row_scores, block, best in zip(rows, table, draft.blocks, table.argmax(-1).tolist(), strict=True):
            failed = (n for n, token in enumerate(block) if not self._passes(row_scores[n], token, best[n]))
            kept = next(failed, len(block))
            row.relaxed += [len(row.tokens) + n for n in range(kept) if block[n] != best[n]]
            verdicts.append((kept, best[kept]))
        return verdicts

    def _passes(self, scores: Any, token: int, best: int) -> bool:
        if token == best:
            return True
        score = scores.item(token)
        near = score > -torch.inf and scores.item(best) - score <= self.tau
        return near and int(np.count_nonzero(scores > score)) < self.beta


class OnDevice(Relaxed):
    """Either rule in tensor operations, for a device that is slow to ask: it is read once, for the verdicts."""

    def verify(self, scores: Tensor, rows: list[Request], draft: Draft) -> list[Verdict]:
        best, tokens = scores.argmax(-1), draft.tokens(scores.device)
        passes = same = tokens == best[:, :-1]
        if self.beta > 1:
            drafted = scores[:, :-1].gather(2, tokens[..., None])
            near = (drafted > -torch.inf) & (scores[:, :-1].amax(-1, keepdim=True) - drafted <= self.tau)
            passes = same | (near[..., 0] & ((scores[:, :-1] > drafted).sum(-1) < self.beta))
        kept = draft.passed(passes)
        verdicts = []
        for row, block, (count, *own) in zip(rows, draft.blocks, draft.read(kept, best), strict=True):
            count = min(count, len(block))
            row.relaxed += [len(row.tokens) + n for n in range(count) if block[n] != own[n]]
            verdicts.append((count, own[count]))
        return verdicts


def best_tokens(scores: Tensor) -> Tensor:
    """The arg max over the last dimension. On a CPU NumPy's is several times faster."""
    return torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)
