"""Drafting with a small autoregressive model, one step a token."""

from specdec.decoding.draft_length.costs import PassCost
from specdec.decoding.drafters.base import GoOn, draft_in_order
from specdec.decoding.job import Job
from specdec.decoding.request import Draft, Request
from specdec.decoding.runner import Follower
from specdec.models.transformer import Transformer


class AutoregressiveDrafter:
    block_size = 6
    largest_block = 16
    reads_states = False

    def __init__(self, network: Transformer) -> None:
        self.network = network
        self.cost = PassCost.of(network)

    def begin(self, job: Job) -> "_Drafting":
        return _Drafting(Follower(self.network, job), job)

    def seconds(self, rows: int, size: int) -> float:
        return size * self.cost.seconds(rows, 1)


class _Drafting:
    def __init__(self, follower: Follower, job: Job) -> None:
        self.follower, self.job = follower, job

    def draft(self, rows: list[Request], sizes: list[int], go_on: GoOn | None = None) -> Draft:
        return draft_in_order(lambda draft, _: self.follower.score_next(rows, draft), self.job, rows, sizes, go_on)
