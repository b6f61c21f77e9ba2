"""A whole round as one CUDA graph: the draft, the verifier's pass, the logits processors and the rule.

`StaticRound` is that round as a function of tensors of static shape. `GraphedRounds` pads a batch to the ladder of
sizes that graphs are captured for, and replays the one that fits.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.decoding import verification
from specdec.decoding.drafters.base import Draft, Drafter, KeepDrafting
from specdec.decoding.drafters.combined import CombinedDrafter, overlaid
from specdec.decoding.drafters.network import Feed, NetworkDrafter
from specdec.decoding.groups import Group, Outcomes
from specdec.decoding.policy import Policy
from specdec.decoding.request import Request
from specdec.decoding.rules.base import Block
from specdec.decoding.runner import Lengths, ModelRunner, StaticRunner
from specdec.models.backends.cuda_graphs import Graph, Graphs, ladder, map_tensors, padded
from specdec.models.devices import upload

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


class GraphedRounds:
    def __init__(self, graphs: Graphs, runner: ModelRunner) -> None:
        self.graphs, self.runner = graphs, runner
        self._table: dict[Hashable, Graph] = {}
        self._arenas: dict[ModelRunner, Hashable] = {}

    def covers(self, groups: list[Group]) -> bool:
        """One graph holds one policy. A user's own rule or processor may read from the device, so it runs eagerly."""
        drafting = {request.block_size != 0 for request in groups[0].requests}
        return self.graphs.working and len(groups) == len(drafting) == 1 and groups[0].policy.built_in

    def run(self, group: Group, draft: Draft, last: Tensor, width: int) -> tuple[Outcomes, Tensor]:
        """After the verifier's rollback. Returns what became of each request, and the verifier's hidden states."""
        requests, policy, device = group.requests, group.policy, last.device
        longest = max(len(request.prompt) + len(request.outputs[0]) for request in requests)
        batch, columns = ladder(len(requests)), ladder(longest + width + 2, FEWEST_COLUMNS)
        model = drafter_runner = None
        drafting: tuple[Feed, Lengths | None, Tensor | None, Tensor | None] | tuple[()] = ()
        given = draft.copied if isinstance(draft, Deferred) else draft
        if isinstance(draft, Deferred):
            model, size = draft.model, draft.model.most(width)
            feed, drafter_runner, drafter_lengths = self._feed(draft, requests, size, batch, columns)
            copies = draft.copies and upload(draft.copies, device, torch.bool)[:, None]
            drafting = feed, drafter_lengths, group.uniforms(draft.model_sizes, size, device), copies  # type: ignore[assignment]
        verifier, lengths = self._static(self.runner, batch, columns, [width + 1] * len(last))
        inputs = Inputs(
            last,
            lengths,
            group.context(draft.sizes, device, columns),
            group.uniforms([size + 1 for size in draft.sizes], width + 1, device),
            padded(given.to(device).tokens, columns=width),
            padded(given.probs, columns=width) if policy.samples and given.probs is not None else None,
            *drafting,
        )
        inputs = map_tensors(lambda tensor: padded(tensor, len(tensor) // len(requests) * batch), inputs)
        function = StaticRound(policy, group.scored, verifier, model, drafter_runner)
        table, hidden = self.graphs.run(self._table, (policy.key, group.scored, columns, model), function, inputs)
        return group.read(table, draft.sizes, width), hidden

    @property
    def runners(self) -> list[ModelRunner]:
        """Those whose networks have run in a graph."""
        return list(self._arenas)

    def clear(self) -> None:
        self._table.clear()

    def _feed(
        self, draft: Deferred, requests: list[Request], size: int, batch: int, columns: int
    ) -> tuple[Feed, StaticRunner | None, Lengths | None]:
        model, runner = draft.model, draft.model.runner
        feed, static, lengths = model.feed(requests, draft.model_sizes), None, None
        width = columns + model.largest_block  # of a network that reads the whole output in every round
        if runner is not None:
            if runner.network.decoder.causal and max(feed.counts) > (width := size + 2):
                runner.forward(*feed.sequences, counts=feed.counts)  # it has missed rounds, and catches up eagerly
                feed = model.feed(requests, draft.model_sizes)
            static, lengths = self._static(runner, batch, columns, [count + size - 1 for count in feed.counts])
        sequences = tuple(padded(sequence, columns=width) for sequence in feed.sequences)
        return Feed(sequences, upload(feed.counts, self.runner.network.device), feed.others), static, lengths

    def _static(self, runner: ModelRunner, batch: int, columns: int, growth: list[int]) -> tuple[StaticRunner, Lengths]:
        static, lengths = runner.static(batch, columns, growth)
        if self._arenas.setdefault(runner, runner.arena) != runner.arena:  # it has grown, so it has moved
            self._arenas[runner] = runner.arena
            self.clear()
        return static, lengths
