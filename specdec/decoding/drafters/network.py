"""What the drafters with a network share: from its logits to a block, chosen as each request's policy would choose."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.decoding.drafters.base import Draft, Drafter, KeepDrafting
from specdec.decoding.groups import Group, group_by_policy
from specdec.decoding.policy import Policy
from specdec.decoding.request import Request, until_eos
from specdec.decoding.runner import Forward, ModelRunner
from specdec.decoding.verification import Context, best_tokens, choose
from specdec.models.devices import is_host, upload

# All (batch, size, vocab) at once, or a function from the (batch, n) tokens so far to (batch, vocab) for the next.
Logits = Tensor | Callable[[Tensor], Tensor]


class Feed(NamedTuple):
    """What a drafting network reads as a round begins."""

    sequences: tuple[Tensor, ...]  # each (batch, tokens, ...)
    counts: list[int] | Tensor  # each row's real tokens among them
    others: tuple[Tensor, ...] = ()  # each (batch, ...), of a shape that does not change from round to round


class NetworkDrafter(Drafter):
    """It has two halves: `feed` runs on the host, and `predict` is tensor operations, which a graph can hold."""

    runner: ModelRunner | None = None
    vocabulary: Tensor | None = None  # the draft vocabulary: the only tokens that its logits score

    def most(self, size: int) -> int:
        """How many of `size` tokens it can draft."""
        return size

    def sizes(self, requests: list[Request], sizes: list[int]) -> list[int]:
        return list(map(self.most, sizes))

    def feed(self, requests: list[Request], sizes: list[int]) -> Feed:
        raise NotImplementedError

    def predict(self, forward: Forward, feed: Feed, size: int) -> Logits:
        raise NotImplementedError

    def draft(self, requests: list[Request], sizes: list[int], keep_drafting: KeepDrafting | None = None) -> Draft:
        sizes = self.sizes(requests, sizes)
        if not any(sizes):
            return Draft([[] for _ in requests], [[] for _ in requests])
        feed, groups = self.feed(requests, sizes), group_by_policy(requests)
        logits = self.predict(self.runner.forward if self.runner else _no_pass, feed, max(sizes))
        if isinstance(logits, Tensor) and all(group.policy.plainly_greedy for group in groups):
            return self._at_once(logits, groups[0].policy, sizes, keep_drafting is not None)
        return self._in_order(logits, groups, sizes, keep_drafting, (*feed.sequences, *feed.others)[0].device)

    def draft_static(
        self, forward: Forward | None, feed: Feed, policy: Policy, context: Context, uniforms: Tensor | None, size: int
    ) -> tuple[Tensor, Tensor | None]:
        """The same tokens and distributions in static shapes: `size` for every row, and on past an EOS."""
        logits = self.predict(forward or _no_pass, feed, size)
        if isinstance(logits, Tensor) and policy.plainly_greedy:
            return best_tokens(policy, logits, self.vocabulary), None
        drafted, probs = context.sizes.new_empty(len(context.sizes), 0), []
        for place in range(size):
            uniform = None if uniforms is None else uniforms[:, place : place + 1]
            choice = choose(policy, _next(logits, drafted), context, drafted, uniform, self.vocabulary)
            drafted = torch.cat([drafted, choice.tokens], dim=1)
            probs += [] if choice.probs is None else [choice.probs]
        return drafted, torch.stack(probs, dim=1) if probs else None

    def clear(self) -> None:
        if self.runner is not None:
            self.runner.clear()

    def _at_once(self, logits: Tensor, policy: Policy, sizes: list[int], confident: bool) -> Draft:
        draft = Draft(best_tokens(policy, logits, self.vocabulary), sizes=sizes)
        if not is_host(logits.device):
            return draft
        blocks = [until_eos(block, policy.eos) for block in draft.blocks]
        if not confident:
            return Draft(blocks)
        return Draft(blocks, [sure[: len(block)] for sure, block in zip(_confidence(logits), blocks, strict=True)])

    def _in_order(
        self,
        logits: Logits,
        groups: list[Group],
        sizes: list[int],
        keep_drafting: KeepDrafting | None,
        device: torch.device,
    ) -> Draft:
        """Token by token. The host can stop early; on a GPU nothing is read back, so a block may run on past an EOS."""
        contexts = [group.context([sizes[row] for row in group.rows], device) for group in groups]
        drafted, eos = torch.empty(len(sizes), 0, dtype=torch.long, device=device), groups[0].policy.eos
        confidence: list[list[float]] = [[] for _ in sizes]
        probs = []
        while (place := drafted.shape[1]) < max(sizes):
            scores, choices = _next(logits, drafted), []
            for group, context in zip(groups, contexts, strict=True):
                uniforms = group.uniforms([int(place < sizes[row]) for row in group.rows], 1, device)
                own = group.select(scores), context, group.select(drafted)
                choices.append(choice := choose(group.policy, *own, uniforms, self.vocabulary))
                for row, sure in zip(group.rows, _confidence(choice.logits), strict=True) if keep_drafting else ():
                    confidence[row] += [sure] * (place < sizes[row])
            tokens = _joined([choice.tokens for choice in choices], groups)
            drafted = torch.cat([drafted, tokens], dim=1)
            if any(group.policy.samples for group in groups):
                probs.append(_joined([choice.probs for choice in choices], groups))
            if is_host(device):
                sizes = [
                    min(n, place + 1) if last in eos else n for n, [last] in zip(sizes, tokens.tolist(), strict=True)
                ]
            growing = [own for own, size in zip(confidence, sizes, strict=True) if size > place + 1]
            if keep_drafting and growing and not keep_drafting(growing):
                break
        sizes, stacked = [min(size, drafted.shape[1]) for size in sizes], torch.stack(probs, dim=1) if probs else None
        return Draft(drafted, confidence if keep_drafting else None, stacked, sizes)


def _next(logits: Logits, drafted: Tensor) -> Tensor:
    return logits[:, drafted.shape[1]].contiguous() if isinstance(logits, Tensor) else logits(drafted)


def _confidence(logits: Tensor) -> list:
    return logits.softmax(-1).amax(-1).tolist()


def _joined(parts: list[Tensor | None], groups: list[Group]) -> Tensor:
    """The whole batch's tensor from its groups'. A group that has none gets zeros."""
    some = next(part for part in parts if part is not None)
    if len(groups) == 1:
        return some
    whole = some.new_zeros(sum(len(group.rows) for group in groups), *some.shape[1:])
    for part, group in zip(parts, groups, strict=True):
        if part is not None:
            whole[upload(group.rows, whole.device)] = part
    return whole


def _no_pass(*inputs: object, counts: object = None) -> Tensor:
    raise AssertionError("this drafter has no runner")
