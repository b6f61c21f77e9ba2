"""Drafting from the verifier's own states: step by step, or with blockwise heads."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from specdec.decoding.draft_length.costs import Pass, PassCost, blank_sources
from specdec.decoding.drafters.base import Draft, Drafter, KeepDrafting
from specdec.decoding.drafters.choosing import draft_in_order
from specdec.decoding.request import Request, States
from specdec.decoding.runner import ModelRunner, last_of
from specdec.models.drafters.states import BlockwiseHeads, StateStepper
from specdec.models.kv_cache import KVCache
from specdec.models.transformer import Transformer


class StateDrafter(Drafter):
    """Position n reads the state and the token before token n. Within a block, that state is its own guess."""

    reads_states = True
    largest_block = 16

    def __init__(self, network: StateStepper, verifier: Transformer) -> None:
        self.network, self.verifier, self.block_size = network, verifier, network.shape.block_size
        self.runner, self.cost = ModelRunner(network, self._encode), PassCost(network, self._blank_pass)
        self._settled: dict[Request, int] = {}  # the cached positions that read the verifier's own states

    def draft(self, requests: list[Request], sizes: list[int], keep_drafting: KeepDrafting | None = None) -> Draft:
        guess = self._catch_up(requests)

        def next_logits(_: int, last: Tensor | None) -> Tensor:
            nonlocal guess
            if last is not None:
                guess = self.runner.forward(guess, self.verifier.embed(last))
            return self.network.logits(guess[:, 0])

        return draft_in_order(next_logits, requests, sizes, keep_drafting, self.network.shortlist)

    def _catch_up(self, requests: list[Request]) -> Tensor:
        """Read the states that have come since the last draft. Returns (batch, 1, width): the guess at the next."""
        network, runner = self.network, self.runner
        runner.assign(requests)
        cached = runner.rollback([min(self._settled.get(request, 0), len(request.tokens)) for request in requests])
        self._settled = {request: len(request.tokens) + 1 for request in requests}
        spans = [
            (request, slice(count, self._settled[request])) for request, count in zip(requests, cached, strict=True)
        ]
        states = [torch.stack([network.mean, *_states(request).target][span]) for request, span in spans]
        tokens = self.verifier.pad([[request.prompt[-1], *request.tokens][span] for request, span in spans])
        inputs, counts = network.standard(pad_sequence(states, batch_first=True)), list(map(len, states))
        return last_of(runner.forward(inputs, self.verifier.embed(tokens), counts=counts), counts)[:, None]

    def _encode(self, requests: list[Request]) -> KVCache:
        encoded = [source for request in requests if (source := _states(request).source) is not None]
        return self.network.remember(pad_sequence(encoded, batch_first=True), list(map(len, encoded)))

    def seconds(self, rows: int, size: int) -> float:
        return size * self.cost.seconds(rows, 1)

    def clear(self) -> None:
        self.runner.clear()

    def _blank_pass(self, rows: int, width: int) -> Pass:
        network = self.network
        zeros = network.mean.new_zeros(rows, width, len(network.mean))
        caches = blank_sources(network, rows), network.new_cache(rows, width)
        return lambda: network.logits(network.decode(zeros, zeros, *caches))


class HeadsDrafter(Drafter):
    reads_states = True

    def __init__(self, network: BlockwiseHeads) -> None:
        self.network = network
        self.block_size = self.largest_block = network.shape.block_size
        self.cost = PassCost(network, self._blank_pass)

    def draft(self, requests: list[Request], sizes: list[int], keep_drafting: KeepDrafting | None = None) -> Draft:
        network = self.network
        # Before its first token a request has no state to guess from.
        sizes = [min(size, self.block_size) if r.tokens else 0 for r, size in zip(requests, sizes, strict=True)]
        last = [_states(r).target[len(r.tokens) - 1] if r.tokens else network.mean for r in requests]
        logits = network.logits(network(network.standard(torch.stack(last))))
        return draft_in_order(lambda n, _: logits[:, n], requests, sizes, keep_drafting, network.shortlist)

    def seconds(self, rows: int, size: int) -> float:
        return self.cost.seconds(rows, 1)

    def _blank_pass(self, rows: int, width: int) -> Pass:
        zeros = self.network.mean.new_zeros(rows * width, len(self.network.mean))
        return lambda: self.network.logits(self.network(zeros))


def _states(request: Request) -> States:
    assert request.states is not None
    return request.states
