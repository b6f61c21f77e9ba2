"""The round loop: draft, verify, accept, advance. Plain decoding is this loop with empty blocks."""

from collections.abc import Iterable, Iterator

from specdec.decoding.blocks import Blocks
from specdec.decoding.drafters.base import Drafting
from specdec.decoding.job import Job
from specdec.decoding.request import Request, States
from specdec.decoding.runner import Verifier
from specdec.models.transformer import Transformer


def run_rounds(network: Transformer, blocks: Blocks, waiting: Iterable[Request], job: Job) -> Iterator[list[Request]]:
    """Decode all `waiting` rows, and yield the batch after each round."""
    verifier = Verifier(network, job)
    for rows in batches(waiting, job.batch_size):
        verifier.seat(rows)
        draft = blocks.draft(rows)
        scores = verifier.score(rows, draft)  # (rows, block + 1, vocab)
        job.constrain_within(scores, rows, draft)
        verdicts = job.rule.verify(scores, rows, draft)
        for row, block, (kept, token) in zip(rows, draft.blocks, verdicts, strict=True):
            row.advance(block, kept, token, job.eos)
        blocks.learn(verdicts)
        yield rows


def run_unverified(drafting: Drafting, waiting: Iterable[Request], job: Job) -> Iterator[list[Request]]:
    """The baseline with no verifier: the drafter's blocks are the output."""
    for rows in batches(waiting, job.batch_size):
        draft = drafting.draft(rows, [min(job.largest_block, row.limit - len(row.tokens)) for row in rows])
        draft.read()
        for row, block in zip(rows, draft.blocks, strict=True):
            row.extend(block, job.eos)
            row.rounds += 1
        yield rows


def keeping_states(rounds: Iterator[list[Request]], waiting: list[Request]) -> Iterator[list[Request]]:
    """`rounds`, with the verifier's states kept for as long as each row is being decoded."""
    for row in waiting:
        row.states = States()
    for rows in rounds:
        for row in rows:
            row.states = None if row.finish_reason else row.states
        yield rows


def batches(waiting: Iterable[Request], size: int) -> Iterator[list[Request]]:
    """The unfinished rows for each round. A finished row gives its place to a waiting one, or else to the last."""
    waiting = iter(waiting)
    rows = [row for _, row in zip(range(size), waiting, strict=False)]
    while rows:
        yield rows
        rows = list(rows)
        for place in reversed(range(len(rows))):
            if rows[place].finish_reason:
                successor = next(waiting, None) or rows.pop()
                if place < len(rows):
                    rows[place] = successor
