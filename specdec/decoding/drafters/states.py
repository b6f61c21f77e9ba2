"""Drafting from the verifier's own states: step by step, or with blockwise heads."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from specdec.decoding.draft_length.costs import Pass, PassCost, blank, blank_memory
from specdec.decoding.drafters.base import GoOn, draft_in_order
from specdec.decoding.job import Job
from specdec.decoding.request import Draft, Request, States
from specdec.decoding.runner import Seats, last_of, within_capacity
from specdec.models.drafters.states import BlockwiseHeads, StateStepper
from specdec.models.kv_cache import KVCache
from specdec.models.transformer import Transformer


class StateDrafter:
    reads_states = True
    largest_block = 16

    def __init__(self, network: StateStepper, verifier: Transformer) -> None:
        self.network, self.verifier, self.block_size = network, verifier, network.shape.block_size
        self.cost = PassCost(network, self._blank_pass)

    def begin(self, job: Job) -> "_Stepping":
        return _Stepping(self.network, self.verifier, job)

    def seconds(self, rows: int, size: int) -> float:
        return size * self.cost.seconds(rows, 1)

    def _blank_pass(self, rows: int, width: int) -> Pass:
        network = self.network
        zeros = network.mean.new_zeros(rows, width, len(network.mean))
        memory = blank_memory(network, rows) if network.shape.cross else None
        past = blank(network.new_cache(rows, width), 0, width)
        return lambda: network.logits(network(zeros, zeros, memory, past))


class _Stepping:
    """Position n reads the state and the token before token n. Within a block, that state is its own guess."""

    def __init__(self, network: StateStepper, verifier: Transformer, job: Job) -> None:
        self.network, self.verifier, self.job = network, verifier, job
        memory = network.new_cache(job.batch_size, job.longest_source) if network.shape.cross else None
        self.seats = Seats(memory, self._remember)
        self.capacity = job.longest_target + job.largest_block
        self.past = network.new_cache(job.batch_size, self.capacity)
        self.settled: list[int] = []  # the positions of each row of `past` that read the verifier's own states

    def draft(self, rows: list[Request], sizes: list[int], go_on: GoOn | None = None) -> Draft:
        network, verifier = self.network, self.verifier
        guess = self._catch_up(rows)

        def scores_after(draft: Draft, position: int) -> Tensor:
            nonlocal guess
            if position:
                unread = draft.unread
                tokens = verifier.pad([block[-1:] or [0] for block in draft.blocks]) if unread is None else unread
                guess = network(guess, verifier.embed(tokens[:, -1:]), self.seats.memory, self.past)
                self.past.lengths[: len(rows)] = [length + position for length in self.settled]
            return network.logits(guess[:, 0])

        return draft_in_order(scores_after, self.job, rows, sizes, go_on, network.shortlist)

    def _catch_up(self, rows: list[Request]) -> Tensor:
        """Read the states that have come since the last draft. Returns (rows, 1, width): the guess at the next."""
        network = self.network
        if rows != self.seats.rows:
            origins = self.seats.seat(rows, self.past)
            self.settled = [0 if origin is None else self.settled[origin] for origin in origins]
        lengths = [len(row.tokens) + 1 for row in rows]
        kept = [min(settled, length - 1) for settled, length in zip(self.settled, lengths, strict=True)]
        kept = within_capacity(kept, lengths, self.capacity)
        spans = list(zip(rows, kept, lengths, strict=True))
        states = [torch.stack([network.mean, *_states(row).target][keep:end]) for row, keep, end in spans]
        tokens = self.verifier.pad([[row.lead[-1], *row.tokens][keep:] for row, keep, _ in spans])

        self.past.lengths[: len(rows)] = kept
        inputs = network.standard(pad_sequence(states, batch_first=True))
        guesses = network(inputs, self.verifier.embed(tokens), self.seats.memory, self.past)
        self.past.lengths[: len(rows)] = self.settled = lengths
        return last_of(guesses, list(map(len, states)))[:, None]

    def _remember(self, rows: list[Request]) -> KVCache:
        encoded = [source for row in rows if (source := _states(row).source) is not None]
        return self.network.remember(pad_sequence(encoded, batch_first=True), list(map(len, encoded)))


class HeadsDrafter:
    reads_states = True

    def __init__(self, network: BlockwiseHeads) -> None:
        self.network = network
        self.block_size = self.largest_block = network.shape.block_size
        self.cost = PassCost(network, self._blank_pass)

    def begin(self, job: Job) -> "_Guessing":
        return _Guessing(self.network, job)

    def seconds(self, rows: int, size: int) -> float:
        return self.cost.seconds(rows, 1)

    def _blank_pass(self, rows: int, width: int) -> Pass:
        zeros = self.network.mean.new_zeros(rows * width, len(self.network.mean))
        return lambda: self.network.logits(self.network(zeros))


class _Guessing:
    def __init__(self, network: BlockwiseHeads, job: Job) -> None:
        self.network, self.job = network, job

    def draft(self, rows: list[Request], sizes: list[int], go_on: GoOn | None = None) -> Draft:
        network = self.network
        # Before its first token a row has no state to guess from.
        sizes = [
            min(size, network.shape.block_size) if row.tokens else 0 for row, size in zip(rows, sizes, strict=True)
        ]
        last = [_states(row).target[len(row.tokens) - 1] if row.tokens else network.mean for row in rows]
        scores = network.logits(network(network.standard(torch.stack(last))))
        return draft_in_order(lambda _, n: scores[:, n], self.job, rows, sizes, go_on, network.shortlist)


def _states(row: Request) -> States:
    assert row.states is not None
    return row.states
