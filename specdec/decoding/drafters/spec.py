"""Drafting with the Spec-Drafter: one pass for the whole block."""

import torch
from torch import Tensor

from specdec.decoding.draft_length.costs import SOURCE_LENGTH, Pass, PassCost, blank_memory
from specdec.decoding.drafters.base import GoOn, draft_in_order, in_vocabulary
from specdec.decoding.job import Job
from specdec.decoding.request import UNREAD, Draft, Request, until_eos
from specdec.decoding.rules.greedy import best_tokens
from specdec.decoding.runner import known, readable, seats_for
from specdec.models.drafters.spec import SpecDrafter

_TYPICAL_PREFIX = 10


class BlockDrafter:
    reads_states = False

    def __init__(self, network: SpecDrafter) -> None:
        self.network = network
        self.block_size = self.largest_block = network.block_size
        self.cost = PassCost(network, self._blank_pass)

    def begin(self, job: Job) -> "_Drafting":
        return _Drafting(self.network, job)

    def seconds(self, rows: int, size: int) -> float:
        return self.cost.seconds(rows, _TYPICAL_PREFIX + self.block_size)

    def _blank_pass(self, rows: int, width: int) -> Pass:
        network, memory = self.network, blank_memory(self.network, rows)
        tokens, source = (network.pad([[0] * length] * rows) for length in (width, SOURCE_LENGTH))
        return lambda: network.logits(network.decode(tokens, [width] * rows, source, memory))


class _Drafting:
    def __init__(self, network: SpecDrafter, job: Job) -> None:
        self.network, self.job = network, job
        self.seats = seats_for(network, job)
        self.source: Tensor | None = None

    def draft(self, rows: list[Request], sizes: list[int], go_on: GoOn | None = None) -> Draft:
        job = self.job
        sizes = [min(size, self.network.block_size) for size in sizes]
        scores = in_vocabulary(self._predict(rows, max(sizes)), job.vocab_size)
        if not job.plainly_greedy:
            return draft_in_order(lambda _, n: scores[:, n].contiguous(), job, rows, sizes, go_on)
        best = best_tokens(scores)
        if job.on_device:
            return Draft([[UNREAD] * size for size in sizes], unread=best, eos=job.eos)
        blocks = [until_eos(block[:size], job.eos) for block, size in zip(best.tolist(), sizes, strict=True)]
        if go_on is None:
            return Draft(blocks)
        sureness = scores.softmax(-1).amax(-1).tolist()
        return Draft(blocks, [sure[: len(block)] for sure, block in zip(sureness, blocks, strict=True)])

    def _predict(self, rows: list[Request], size: int) -> Tensor:
        """(rows, size, vocab). There are always as many masks as in training: their number changes the guess."""
        network, seats = self.network, self.seats
        if rows != seats.rows:
            seats.seat(rows)
            if network.architecture.copy_source:
                self.source = network.pad([readable(network, row.source) for row in rows])
        inputs = [known(network, row.tokens) + [network.mask] * network.block_size for row in rows]
        assert seats.memory is not None
        hidden = network.decode(network.pad(inputs), list(map(len, inputs)), self.source, seats.memory)
        starts = [len(row.tokens) for row in rows]
        if min(starts) == max(starts):
            return network.logits(hidden[:, starts[0] : starts[0] + size])
        return network.logits(torch.stack([states[n : n + size] for states, n in zip(hidden, starts, strict=True)]))
