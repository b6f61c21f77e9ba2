"""Copying from the source beside another drafter: each round, a row takes whichever promises it more."""

from torch import Tensor

from specdec.decoding.drafters.base import Drafter, Drafting, GoOn
from specdec.decoding.drafters.copy import CopyDrafter
from specdec.decoding.job import Job
from specdec.decoding.request import Draft, Request

_PRIOR = 2.0  # tokens that the model is taken to get accepted, until a row has shown otherwise
_MEMORY = 0.7  # the weight that a row's estimate keeps at each of the model's rounds


class CombinedDrafter:
    def __init__(self, model: Drafter) -> None:
        self.model, self.copier = model, CopyDrafter()
        self.block_size, self.reads_states = model.block_size, model.reads_states
        self.largest_block = max(model.largest_block, self.copier.block_size)

    def begin(self, job: Job) -> "_Drafting":
        return _Drafting(self.model.begin(job), self.copier.begin(job))

    def seconds(self, rows: int, size: int) -> float:
        return self.model.seconds(rows, size)


class _Drafting:
    """A row's choice rests on its own past alone, so it is the same in any batch, and cannot bias a sample."""

    def __init__(self, model: Drafting, copier: Drafting) -> None:
        self.model, self.copier = model, copier
        self.promise: dict[Request, float] = {}  # the model's
        self.asked: dict[Request, int] = {}  # the round that the model last drafted

    def draft(self, rows: list[Request], sizes: list[int], go_on: GoOn | None = None) -> Draft:
        self.promise = {row: self._updated(row) for row in rows}
        copied = self.copier.draft(rows, sizes)
        assert copied.confidence is not None
        copies = [_expected(sure) > self.promise[row] for row, sure in zip(rows, copied.confidence, strict=True)]
        self.asked = {row: row.rounds for row, copy in zip(rows, copies, strict=True) if not copy}
        sizes = [0 if copy else size for copy, size in zip(copies, sizes, strict=True)]
        if not any(sizes):
            draft = Draft([[] for _ in rows], [[] for _ in rows])
        else:
            draft = self.model.draft(rows, sizes, go_on)
        if any(copies):
            draft.read()
            for index in (index for index, copy in enumerate(copies) if copy):
                draft.blocks[index] = copied.blocks[index]
                if draft.confidence is not None:
                    draft.confidence[index] = copied.confidence[index]
            if draft.distributions is not None:
                draft.distributions = _with_certain(draft, draft.distributions, copies)
        return draft

    def _updated(self, row: Request) -> float:
        promise = self.promise.get(row, _PRIOR)
        if self.asked.get(row, row.rounds) < row.rounds:
            return _MEMORY * promise + (1 - _MEMORY) * row.history[self.asked[row]][1]
        return promise


def _expected(confidence: list[float]) -> float:
    """Accepted tokens of a copied block. Even a match of one token goes on about every third time."""
    total, alive = 0.0, 1.0
    for sure in confidence:
        alive *= min(0.25 + 1.25 * sure, 0.92)
        total += alive
    return total


def _with_certain(draft: Draft, distributions: Tensor, copies: list[bool]) -> Tensor:
    """The model's `distributions`, in which the rows that copy were sure of their tokens."""
    tokens = draft.tokens(distributions.device)[..., None]
    merged = distributions.new_zeros(len(copies), draft.width, distributions.shape[2]).scatter_(2, tokens, 1.0)
    width = min(draft.width, distributions.shape[1])  # on a device the model drafts on past an EOS
    for index in (index for index, copy in enumerate(copies) if not copy):
        merged[index, :width] = distributions[index, :width]
    return merged
