"""Drafting with the Spec-Drafter: one pass for the whole block."""

import torch
from torch import Tensor

from specdec.decoding.draft_length.costs import SOURCE_LENGTH, Pass, PassCost, blank_forward
from specdec.decoding.drafters.network import Feed, Logits, NetworkDrafter
from specdec.decoding.request import Request
from specdec.decoding.runner import Forward, ModelRunner, known, readable
from specdec.models.backends.cuda_graphs import padded
from specdec.models.devices import upload
from specdec.models.drafters.spec import SpecDrafter

_TYPICAL_PREFIX = 10


class BlockDrafter(NetworkDrafter):
    runner: ModelRunner

    def __init__(self, network: SpecDrafter) -> None:
        self.network, self.runner = network, ModelRunner(network)
        self.block_size = self.largest_block = network.block_size
        self.cost = PassCost(network, self._blank_pass)
        self._sources: tuple[Tensor, ...] = ()

    def most(self, size: int) -> int:
        return min(size, self.block_size)

    def feed(self, requests: list[Request], sizes: list[int]) -> Feed:
        """The output so far, and always as many masks as in training: their number changes the guess."""
        network, changed = self.network, requests != self.runner.requests
        self.runner.assign(requests)
        if network.architecture.copy_source and changed:
            sources = network.pad([readable(network, request.source) for request in requests])
            self._sources = (padded(sources, columns=self.runner.source_columns) if network.graphs else sources,)
        inputs = [known(network, request.tokens) + [network.mask] * network.block_size for request in requests]
        return Feed((network.pad(inputs),), list(map(len, inputs)), self._sources)

    def predict(self, forward: Forward, feed: Feed, size: int) -> Logits:
        [tokens], counts = feed.sequences, feed.counts
        hidden = forward(tokens, counts, feed.others[0] if feed.others else None)
        if isinstance(counts, list) and min(counts) == max(counts):
            return self.network.logits(hidden[:, -self.block_size :][:, :size])
        masks = upload(counts, hidden.device)[:, None] - self.block_size + torch.arange(size, device=hidden.device)
        return self.network.logits(hidden[torch.arange(len(hidden), device=hidden.device)[:, None], masks])

    def seconds(self, rows: int, size: int) -> float:
        return self.cost.seconds(rows, _TYPICAL_PREFIX + self.block_size)

    def _blank_pass(self, rows: int, width: int) -> Pass:
        network, forward = self.network, blank_forward(self.network, rows, width)
        tokens, source = (network.pad([[0] * length] * rows) for length in (width, SOURCE_LENGTH))
        lengths = upload([width] * rows, network.device) if network.graphs else [width] * rows
        return lambda: network.logits(forward(tokens, lengths, source))
