"""Drafting with a small autoregressive model, one step a token."""

from torch import Tensor

from specdec.decoding.draft_length.costs import PassCost
from specdec.decoding.drafters.network import Feed, Logits, block_of
from specdec.decoding.drafters.tokens import TokenDrafter
from specdec.decoding.request import Request
from specdec.decoding.runner import Forward, ModelRunner
from specdec.models.transformer import Transformer


class AutoregressiveDrafter(TokenDrafter):
    block_size = 6
    largest_block = 16

    def __init__(self, network: Transformer) -> None:
        self.network, self.runner, self.cost = network, ModelRunner(network), PassCost.of(network)
        self._last: dict[Request, tuple[int, int, int]] = {}  # each one's last draft: its round, start and size

    def unread(self, requests: list[Request], sizes: list[int]) -> list[list[int]]:
        self.runner.assign(requests)
        cached = self.runner.rollback([len(request.prompt) + self._valid(request) for request in requests])
        self._last = {r: (r.rounds, len(r.tokens), size) for r, size in zip(requests, sizes, strict=True)}
        return [(r.prompt + r.tokens)[count:] for r, count in zip(requests, cached, strict=True)]

    def predict(self, forward: Forward, feed: Feed, size: int) -> Logits:
        network, vocab = self.network, self.network.architecture.vocab_size

        def next_logits(last: Tensor | None) -> Tensor:
            if last is None:
                return network.logits(block_of(self.read(forward, feed), feed.counts, 1, 1))[:, 0]
            return network.logits(forward(last.clamp(max=vocab - 1)))[:, 0]

        return next_logits

    def _valid(self, request: Request) -> int:
        """How much of the output the cache can hold rightly. The last token has to be read again for its logits."""
        number, start, size = self._last.get(request, (request.rounds, len(request.tokens), 0))
        kept = request.history[number][1] if number < len(request.history) else 0
        return min(start + min(kept, size), len(request.tokens) - 1)

    def seconds(self, rows: int, size: int) -> float:
        return size * self.cost.seconds(rows, 1)
