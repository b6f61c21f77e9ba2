"""Choosing a block from a drafting network's logits, as each request's policy would choose."""

from collections.abc import Callable

import torch
from torch import Tensor

from specdec.decoding.drafters.base import Draft, KeepDrafting
from specdec.decoding.groups import Group, group_by_policy
from specdec.decoding.request import Request
from specdec.decoding.rules.sampling import draw
from specdec.models.backends.reductions import argmax
from specdec.models.devices import is_host, upload


def plainly_greedy(requests: list[Request]) -> bool:
    """Whether a drafter's choice is just its best logit."""
    return not any(request.policy.processors or request.policy.samples for request in requests)


def in_vocabulary(logits: Tensor, vocab_size: int, draft_vocabulary: Tensor | None = None) -> Tensor:
    """A drafter's logits over the verifier's vocabulary. Tokens that it lacks get no probability."""
    if draft_vocabulary is not None:
        return logits.new_full((len(logits), vocab_size), -torch.inf).index_copy_(1, draft_vocabulary, logits)
    missing = vocab_size - logits.shape[-1]
    return torch.nn.functional.pad(logits, (0, missing), value=-torch.inf) if missing else logits


def draft_in_order(
    next_logits: Callable[[int, Tensor | None], Tensor],
    requests: list[Request],
    sizes: list[int],
    keep_drafting: KeepDrafting | None,
    draft_vocabulary: Tensor | None = None,
) -> Draft:
    """Choose a block token by token. On a GPU nothing is read back, so a block may run on past an EOS.

    `next_logits(n, last)` gives the (batch, vocab) logits for position n, after the (batch, 1) tokens just chosen.
    With a `draft_vocabulary` it scores only those tokens.
    """
    policy, sizes = requests[0].policy, list(sizes)
    groups = [] if plainly_greedy(requests) else group_by_policy(requests)
    columns: list[Tensor] = []
    probs: list[Tensor] = []
    confidence: list[list[float]] = [[] for _ in requests]
    while (position := len(columns)) < max(sizes):
        logits = next_logits(position, columns[-1] if columns else None)
        if draft_vocabulary is not None and not groups:
            tokens = draft_vocabulary[argmax(logits)]
        else:
            logits = in_vocabulary(logits, policy.vocab_size, draft_vocabulary)
            logits = _processed(logits, groups, columns, sizes) if groups else logits
            tokens = argmax(logits)
        if sampling := [group for group in groups if group.policy.samples]:
            probs.append(logits.softmax(-1))
            for group in sampling:
                uniforms = group.uniforms([int(position < sizes[row]) for row in group.rows], 1, logits.device)
                tokens[upload(group.rows, logits.device)] = draw(group.select(probs[-1]), uniforms)[:, 0]
        columns.append(tokens[:, None])

        if is_host(logits.device):
            ends = [token in policy.eos for token in tokens.tolist()]
            sizes = [min(size, position + 1) if end else size for size, end in zip(sizes, ends, strict=True)]
        if keep_drafting is not None:
            for own, size, sure in zip(confidence, sizes, logits.softmax(-1).amax(-1).tolist(), strict=True):
                own += [sure] * (position < size)
            growing = [own for own, size in zip(confidence, sizes, strict=True) if size > position + 1]
            if growing and not keep_drafting(growing):
                break
    if not columns:
        return Draft([[] for _ in requests], confidence)
    sizes, stacked = [min(size, len(columns)) for size in sizes], torch.stack(probs, dim=1) if probs else None
    return Draft(torch.cat(columns, dim=1), confidence if keep_drafting else None, stacked, sizes)


def _processed(logits: Tensor, groups: list[Group], columns: list[Tensor], sizes: list[int]) -> Tensor:
    drafted = torch.cat(columns, dim=1) if columns else logits.new_empty(len(logits), 0, dtype=torch.long)
    if len(groups) == 1:
        return groups[0].process(logits[:, None], drafted, sizes)[:, 0]
    for group in groups:
        processed = group.process(
            group.select(logits)[:, None], group.select(drafted), [sizes[row] for row in group.rows]
        )
        logits[upload(group.rows, logits.device)] = processed[:, 0]
    return logits
