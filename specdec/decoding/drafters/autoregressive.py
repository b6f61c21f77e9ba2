"""Drafting with a small autoregressive model, one step a token."""

from torch import Tensor

from specdec.decoding.draft_length.costs import PassCost
from specdec.decoding.drafters.base import Draft, Drafter, KeepDrafting
from specdec.decoding.drafters.choosing import draft_in_order
from specdec.decoding.request import Request
from specdec.decoding.runner import ModelRunner, known, last_of
from specdec.models.transformer import Transformer


class AutoregressiveDrafter(Drafter):
    block_size = 6
    largest_block = 16

    def __init__(self, network: Transformer) -> None:
        self.network, self.runner, self.cost = network, ModelRunner(network), PassCost.of(network)
        self._last: dict[Request, tuple[int, int, int]] = {}  # each one's last draft: its round, start and size

    def draft(self, requests: list[Request], sizes: list[int], keep_drafting: KeepDrafting | None = None) -> Draft:
        network, runner = self.network, self.runner
        runner.assign(requests)
        cached = runner.rollback([len(request.prompt) + self._valid(request) for request in requests])
        self._last = {r: (r.rounds, len(r.tokens), size) for r, size in zip(requests, sizes, strict=True)}

        def next_logits(_: int, last: Tensor | None) -> Tensor:
            if last is not None:
                return network.logits(runner.forward(last.clamp(max=network.architecture.vocab_size - 1))[:, 0])
            # It may have been left out of some rounds, so it first reads whichever tokens its cache lacks.
            new = [known(network, (r.prompt + r.tokens)[count:]) for r, count in zip(requests, cached, strict=True)]
            counts = list(map(len, new))
            return network.logits(last_of(runner.forward(network.pad(new), counts=counts), counts))

        return draft_in_order(next_logits, requests, sizes, keep_drafting)

    def _valid(self, request: Request) -> int:
        """How much of the output the cache can hold rightly. The last token has to be read again for its logits."""
        number, start, size = self._last.get(request, (request.rounds, len(request.tokens), 0))
        kept = request.history[number][1] if number < len(request.history) else 0
        return min(start + min(kept, size), len(request.tokens) - 1)

    def seconds(self, rows: int, size: int) -> float:
        return size * self.cost.seconds(rows, 1)

    def clear(self) -> None:
        self.runner.clear()
