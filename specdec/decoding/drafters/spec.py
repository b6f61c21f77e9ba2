"""Drafting with the Spec-Drafter: one pass for the whole block."""

import torch
from torch import Tensor

from specdec.decoding.costs import PassCost
from specdec.decoding.drafters.base import GoOn, draft_in_order, in_vocabulary
from specdec.decoding.job import Job
from specdec.decoding.row import Draft, Row, until_eos
from specdec.decoding.rules import Strict, best_tokens
from specdec.decoding.runner import Sources
from specdec.models.spec_drafter import MASK, SpecDrafter

_TYPICAL_PREFIX = 10


class BlockDrafter:
    def __init__(self, network: SpecDrafter) -> None:
        self.network = network
        self.block_size = self.largest_block = network.block_size
        self.cost = PassCost(network)

    def begin(self, job: Job) -> "_Drafting":
        return _Drafting(self.network, job)

    def seconds(self, rows: int, size: int) -> float:
        return self.cost.seconds(rows, _TYPICAL_PREFIX + self.block_size)


class _Drafting:
    def __init__(self, network: SpecDrafter, job: Job) -> None:
        self.network, self.job = network, job
        self.sources = Sources(network, job.batch_size, job.longest_source)
        self.source: Tensor | None = None

    def draft(self, rows: list[Row], sizes: list[int], go_on: GoOn | None = None) -> Draft:
        job = self.job
        sizes = [min(size, self.network.block_size) for size in sizes]
        scores = in_vocabulary(self._predict(rows, max(sizes)), job.vocab_size)
        if job.constraints.active or not isinstance(job.rule, Strict):
            return draft_in_order(lambda _, n: scores[:, n].contiguous(), job, rows, sizes, go_on)
        blocks = [until_eos(best[:size], job.eos) for best, size in zip(best_tokens(scores), sizes, strict=True)]
        if go_on is None:
            return Draft(blocks)
        sureness = scores.softmax(-1).amax(-1).tolist()
        return Draft(blocks, [sure[: len(block)] for sure, block in zip(sureness, blocks, strict=True)])

    def _predict(self, rows: list[Row], size: int) -> Tensor:
        """(rows, size, vocab). There are always as many masks as in training: their number changes the guess."""
        network, sources = self.network, self.sources
        if rows != sources.rows:
            sources.seat(rows)
            if network.architecture.copy_source:
                self.source = network.pad([sources.readable(row.source) for row in rows])
        inputs = [sources.known(row.tokens) + [MASK] * network.block_size for row in rows]
        hidden = network.decode(network.pad(inputs), list(map(len, inputs)), self.source, sources.memory)
        masks = [states[len(row.tokens) : len(row.tokens) + size] for states, row in zip(hidden, rows, strict=True)]
        return network.logits(torch.stack(masks))
