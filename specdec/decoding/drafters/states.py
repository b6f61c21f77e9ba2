"""Drafting from the verifier's own states: step by step, or with blockwise heads."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from specdec.decoding.draft_length.costs import Pass, PassCost, blank_forward
from specdec.decoding.drafters.network import Feed, Logits, NetworkDrafter
from specdec.decoding.request import Request, States
from specdec.decoding.runner import Forward, ModelRunner, last_of
from specdec.models.drafters.states import BlockwiseHeads, StateStepper
from specdec.models.kv_cache import KVCache
from specdec.models.transformer import Transformer


class StateDrafter(NetworkDrafter):
    """Position n reads the state and the token before token n. Within a block, that state is its own guess."""

    runner: ModelRunner
    reads_states = True
    largest_block = 16

    def __init__(self, network: StateStepper, verifier: Transformer) -> None:
        self.network, self.verifier, self.block_size = network, verifier, network.shape.block_size
        self.vocabulary = network.shortlist
        self.runner, self.cost = ModelRunner(network, self._encode), PassCost(network, self._blank_pass)
        self._settled: dict[Request, int] = {}  # the cached positions that read the verifier's own states

    def feed(self, requests: list[Request], sizes: list[int]) -> Feed:
        """The states that have come since the last draft, each with the token that was chosen from it."""
        network, runner = self.network, self.runner
        runner.assign(requests)
        cached = runner.rollback([min(self._settled.get(request, 0), len(request.tokens)) for request in requests])
        self._settled = {request: len(request.tokens) + 1 for request in requests}
        spans = [(r, slice(count, self._settled[r])) for r, count in zip(requests, cached, strict=True)]
        states = [torch.stack([network.mean, *_states(request).target][span]) for request, span in spans]
        tokens = self.verifier.pad([[request.prompt[-1], *request.tokens][span] for request, span in spans])
        inputs = network.standard(pad_sequence(states, batch_first=True)), self.verifier.embed(tokens)
        return Feed(inputs, list(map(len, states)))

    def predict(self, forward: Forward, feed: Feed, size: int) -> Logits:
        guesses = [last_of(forward(*feed.sequences, counts=feed.counts), feed.counts)[:, None]]

        def next_logits(last: Tensor | None) -> Tensor:
            if last is not None:
                guesses.append(forward(guesses[-1], self.verifier.embed(last)))
            return self.network.logits(guesses[-1][:, 0])

        return next_logits

    def _encode(self, requests: list[Request]) -> KVCache:
        encoded = [source for request in requests if (source := _states(request).source) is not None]
        return self.network.remember(pad_sequence(encoded, batch_first=True), list(map(len, encoded)))

    def seconds(self, rows: int, size: int) -> float:
        return size * self.cost.seconds(rows, 1)

    def _blank_pass(self, rows: int, width: int) -> Pass:
        network = self.network
        zeros = network.mean.new_zeros(rows, width, len(network.mean))
        forward = blank_forward(network, rows, width)
        return lambda: network.logits(forward(zeros, zeros))


class HeadsDrafter(NetworkDrafter):
    reads_states = True

    def __init__(self, network: BlockwiseHeads) -> None:
        self.network, self.vocabulary = network, network.shortlist
        self.block_size = self.largest_block = network.shape.block_size
        self.cost = PassCost(network, self._blank_pass)

    def most(self, size: int) -> int:
        return min(size, self.block_size)

    def sizes(self, requests: list[Request], sizes: list[int]) -> list[int]:
        """Before its first token a request has no state to guess from."""
        return [self.most(size) if request.tokens else 0 for request, size in zip(requests, sizes, strict=True)]

    def feed(self, requests: list[Request], sizes: list[int]) -> Feed:
        last = [_states(r).target[len(r.tokens) - 1] if r.tokens else self.network.mean for r in requests]
        return Feed((), [0] * len(requests), (torch.stack(last),))

    def predict(self, forward: Forward, feed: Feed, size: int) -> Logits:
        return self.network.logits(self.network(self.network.standard(feed.others[0]))[:, :size])

    def seconds(self, rows: int, size: int) -> float:
        return self.cost.seconds(rows, 1)

    def _blank_pass(self, rows: int, width: int) -> Pass:
        zeros = self.network.mean.new_zeros(rows * width, len(self.network.mean))
        return lambda: self.network.logits(self.network(zeros))


def _states(request: Request) -> States:
    assert request.states is not None
    return request.states
