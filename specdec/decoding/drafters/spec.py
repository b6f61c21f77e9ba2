"""Drafting with the Spec-Drafter: one pass for the whole block."""

import torch
from torch import Tensor

from specdec.decoding.draft_length.costs import SOURCE_LENGTH, Pass, PassCost, blank_sources
from specdec.decoding.drafters.base import Draft, Drafter, KeepDrafting
from specdec.decoding.drafters.choosing import draft_in_order, in_vocabulary, plainly_greedy
from specdec.decoding.request import Request, until_eos
from specdec.decoding.runner import ModelRunner, known, readable
from specdec.models.backends.reductions import argmax
from specdec.models.devices import is_host
from specdec.models.drafters.spec import SpecDrafter

_TYPICAL_PREFIX = 10


class BlockDrafter(Drafter):
    def __init__(self, network: SpecDrafter) -> None:
        self.network, self.runner = network, ModelRunner(network)
        self.block_size = self.largest_block = network.block_size
        self.cost = PassCost(network, self._blank_pass)
        self._sources: Tensor | None = None

    def draft(self, requests: list[Request], sizes: list[int], keep_drafting: KeepDrafting | None = None) -> Draft:
        policy, sizes = requests[0].policy, [min(size, self.block_size) for size in sizes]
        logits = in_vocabulary(self._predict(requests, max(sizes)), policy.vocab_size)
        if not plainly_greedy(requests):
            return draft_in_order(lambda n, _: logits[:, n].contiguous(), requests, sizes, keep_drafting)
        draft = Draft(argmax(logits), sizes=sizes)
        if not is_host(logits.device):
            return draft
        blocks = [until_eos(block, policy.eos) for block in draft.blocks]
        if keep_drafting is None:
            return Draft(blocks)
        sureness = logits.softmax(-1).amax(-1).tolist()
        return Draft(blocks, [sure[: len(block)] for sure, block in zip(sureness, blocks, strict=True)])

    def _predict(self, requests: list[Request], size: int) -> Tensor:
        """(batch, size, vocab). There are always as many masks as in training: their number changes the guess."""
        network = self.network
        if network.architecture.copy_source and requests != self.runner.requests:
            self._sources = network.pad([readable(network, request.source) for request in requests])
        self.runner.assign(requests)
        inputs = [known(network, request.tokens) + [network.mask] * network.block_size for request in requests]
        hidden = self.runner.forward(network.pad(inputs), list(map(len, inputs)), self._sources)
        starts = [len(request.tokens) for request in requests]
        if min(starts) == max(starts):
            return network.logits(hidden[:, starts[0] : starts[0] + size])
        return network.logits(torch.stack([states[n : n + size] for states, n in zip(hidden, starts, strict=True)]))

    def seconds(self, rows: int, size: int) -> float:
        return self.cost.seconds(rows, _TYPICAL_PREFIX + self.block_size)

    def clear(self) -> None:
        self.runner.clear()

    def _blank_pass(self, rows: int, width: int) -> Pass:
        network, cross_kv_cache = self.network, blank_sources(self.network, rows)
        tokens, source = (network.pad([[0] * length] * rows) for length in (width, SOURCE_LENGTH))
        return lambda: network.logits(network.decode(tokens, [width] * rows, source, cross_kv_cache))
