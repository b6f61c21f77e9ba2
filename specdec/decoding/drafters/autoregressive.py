"""Drafting with a small autoregressive model, one step a token."""

from specdec.decoding.costs import PassCost
from specdec.decoding.drafters.base import GoOn, draft_in_order
from specdec.decoding.job import Job
from specdec.decoding.row import Draft, Row
from specdec.decoding.runner import Runner
from specdec.models.transformer import Transformer


class AutoregressiveDrafter:
    block_size = 6
    largest_block = 16

    def __init__(self, network: Transformer) -> None:
        self.network = network
        self.cost = PassCost(network)

    def begin(self, job: Job) -> "_Drafting":
        return _Drafting(Runner(self.network, job), job)

    def seconds(self, rows: int, size: int) -> float:
        return size * self.cost.seconds(rows, 1)


class _Drafting:
    def __init__(self, runner: Runner, job: Job) -> None:
        self.runner, self.job = runner, job

    def draft(self, rows: list[Row], sizes: list[int], go_on: GoOn | None = None) -> Draft:
        return draft_in_order(lambda blocks, _: self.runner.score_next(rows, blocks), self.job, rows, sizes, go_on)
