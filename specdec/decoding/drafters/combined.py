"""Copying from the source beside another drafter: each round, a request takes whichever promises it more."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.functional import pad

from specdec.decoding.drafters.base import Draft, Drafter, KeepDrafting
from specdec.decoding.drafters.copy import CopyDrafter
from specdec.decoding.request import Request
from specdec.models.devices import upload

_PRIOR = 2.0  # tokens that the model is taken to get accepted, until a request has shown otherwise
_MEMORY = 0.7  # the weight that a request's estimate keeps at each of the model's rounds


class CombinedDrafter(Drafter):
    """A request's choice rests on its own past alone, so it is the same in any batch, and cannot bias a sample."""

    def __init__(self, model: Drafter) -> None:
        self.model, self.copier = model, CopyDrafter()
        self.block_size, self.reads_states = model.block_size, model.reads_states
        self.largest_block = max(model.largest_block, self.copier.block_size)
        # The model's promise for each request, and the round that it was last asked to draft.
        self._promises: WeakKeyDictionary[Request, tuple[float, int | None]] = WeakKeyDictionary()

    def draft(self, requests: list[Request], sizes: list[int], keep_drafting: KeepDrafting | None = None) -> Draft:
        copied = self.copier.draft(requests, sizes)
        assert copied.confidence is not None
        copies = [self._copies(request, sure) for request, sure in zip(requests, copied.confidence, strict=True)]
        sizes = [0 if copy else size for copy, size in zip(copies, sizes, strict=True)]
        if not any(sizes):
            return copied
        draft = self.model.draft(requests, sizes, keep_drafting)
        return _merged(draft, copied, copies) if any(copies) else draft

    def _copies(self, request: Request, confidence: list[float]) -> bool:
        promise, asked = self._promises.get(request, (_PRIOR, None))
        if asked is not None and asked < request.rounds:
            promise = _MEMORY * promise + (1 - _MEMORY) * request.history[asked][1]
        copies = _expected(confidence) > promise
        self._promises[request] = promise, None if copies else request.rounds
        return copies

    def seconds(self, rows: int, size: int) -> float:
        return self.model.seconds(rows, size)

    def clear(self) -> None:
        self.model.clear()


def _expected(confidence: list[float]) -> float:
    """Accepted tokens of a copied block. Even a match of one token goes on about every third time."""
    total, alive = 0.0, 1.0
    for sure in confidence:
        alive *= min(0.25 + 1.25 * sure, 0.92)
        total += alive
    return total


def _merged(model: Draft, copied: Draft, copies: list[bool]) -> Draft:
    """The model's draft, with the blocks of the rows that copy. Those were sure of their tokens."""

    def each(theirs: list[Any], ours: list[Any]) -> list[Any]:
        return [own if copy else other for other, own, copy in zip(theirs, ours, copies, strict=True)]

    sizes, device = each(model.sizes, copied.sizes), model.tokens.device
    copying, width = upload(copies, device, torch.bool)[:, None], max(sizes)
    ours, theirs = (pad(draft.to(device).tokens, (0, width - draft.width)) for draft in (copied, model))
    tokens = torch.where(copying, ours, theirs)
    probs = None if model.probs is None else pad(model.probs, (0, 0, 0, width - model.width))
    if probs is not None:
        probs = torch.where(copying[..., None], torch.zeros_like(probs).scatter_(2, tokens[..., None], 1.0), probs)
    confidence = model.confidence and copied.confidence and each(model.confidence, copied.confidence)
    return Draft(tokens, confidence, probs, sizes)
