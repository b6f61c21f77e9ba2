"""A round as one function of tensors of static shape, which is what a CUDA graph can hold."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.decoding import verification
from specdec.decoding.drafters.base import Draft, Drafter, KeepDrafting
from specdec.decoding.drafters.combined import CombinedDrafter, overlaid
from specdec.decoding.drafters.network import Feed, NetworkDrafter
from specdec.decoding.policy import Policy
from specdec.decoding.request import Request
from specdec.decoding.rules.base import Block
from specdec.decoding.runner import Lengths, StaticRunner

FEWEST_COLUMNS = 64
_WIDEST_EXACT = 32  # a larger fixed block is mostly cut short by its request's limit, so it gets a ladder too


class Inputs(NamedTuple):
    last: Tensor  # (rows, 1): the token that the verifier's pass begins with
    lengths: Lengths
    context: verification.Context
    uniforms: Tensor | None  # the rule's
    given: Tensor  # (rows, width): blocks from the host, such as copied ones
    given_probs: Tensor | None
    # For a drafting network:
    feed: Feed | None = None
    drafter_lengths: Lengths | None = None
    drafter_uniforms: Tensor | None = None
    takes_given: Tensor | None = None  # (rows, 1): the rows whose blocks are the given ones all the same


@dataclass(frozen=True)
class StaticRound:
    policy: Policy
    scored: bool
    verifier: StaticRunner
    drafter: NetworkDrafter | None
    drafter_runner: StaticRunner | None

    def __call__(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Returns the table for `Group.read`, and the verifier's hidden states."""
        policy, context, tokens, probs = self.policy, inputs.context, inputs.given, inputs.given_probs
        if self.drafter is not None and inputs.feed is not None:
            forward = self.drafter_runner.at(inputs.drafter_lengths) if self.drafter_runner else None
            size = self.drafter.most(tokens.shape[1])
            drafted = self.drafter.draft_static(forward, inputs.feed, policy, context, inputs.drafter_uniforms, size)
            tokens, probs = overlaid(*drafted, inputs.given, inputs.takes_given)
        hidden = self.verifier.at(inputs.lengths)(torch.cat([inputs.last, tokens], dim=1))
        logits = self.verifier.network.logits(hidden)
        if policy.num_beams > 1:
            return verification.search(policy, logits, context, self.scored), hidden
        block = Block(tokens, context.sizes, probs, inputs.uniforms)
        return verification.verify(policy, logits, context, block, self.scored), hidden


class Deferred(Draft):
    """A draft of which only the sizes are settled. `model` will draft it inside the graph, but for rows that copy."""

    def __init__(self, model: NetworkDrafter, sizes: list[int], copied: Draft, copies: list[bool] | None) -> None:
        self.model, self.model_sizes, self.copied, self.copies = model, sizes, copied, copies
        own = [other if copy else size for size, other, copy in zip(sizes, copied.sizes, copies or [], strict=False)]
        super().__init__([], sizes=own or sizes)


def defer(drafter: Drafter, requests: list[Request], sizes: list[int], keep_drafting: KeepDrafting | None) -> Draft:
    """Stands in for `drafter.draft`. Drafters with no network of ours run now, on the host."""
    model = drafter.model if isinstance(drafter, CombinedDrafter) else drafter
    if not isinstance(model, NetworkDrafter) or keep_drafting is not None:
        return drafter.draft(requests, sizes, keep_drafting)
    copied, copies = Draft([[] for _ in requests]), None
    if isinstance(drafter, CombinedDrafter):
        copied, copies, sizes = drafter.divide(requests, sizes)
    sizes = model.sizes(requests, sizes)
    return Deferred(model, sizes, copied, copies) if any(sizes) else copied


def widths(requests: list[Request], drafter: Drafter | None) -> list[int]:
    """The ladder of block sizes for a batch."""
    if drafter is None or requests[0].block_size == 0:
        return [0]
    fixed = max(request.block_size or 0 for request in requests)
    widest = fixed or drafter.largest_block
    widest = drafter.most(widest) if isinstance(drafter, NetworkDrafter) else widest
    steps = [] if 0 < fixed <= _WIDEST_EXACT else [1 << n for n in range(1, (widest - 1).bit_length())]
    return [0, *steps, widest]
