"""`block_size="auto"`: each round's block follows from what passes cost here and how drafts have fared.

The aim is the most tokens a second. If decoding now writes `rate` tokens a second, one more drafted position is
worth its time when the tokens that it can be expected to add exceed `rate` × that time.
"""

import time
from functools import cached_property
from itertools import accumulate
from operator import mul

import torch

from specdec.decoding.draft_length.costs import PassCost
from specdec.decoding.draft_length.experience import Experience
from specdec.decoding.drafters.base import Drafter, Drafting
from specdec.decoding.job import Job
from specdec.decoding.request import Draft, Request, Verdict
from specdec.decoding.rules.greedy import Strict

_MARGIN = 1.05  # drafting must promise this speed-up, since the estimates are not exact
_PROBE_SHARE = 0.01  # of the time, spent on trying a drafter that has not been paying
_PROBE_SIZE = 2


class AutoBlocks:
    def __init__(self, drafter: Drafter, verifier: PassCost, experience: Experience, job: Job) -> None:
        self.drafter, self.verifier, self.experience, self.job = drafter, verifier, experience, job
        # Under sampling, a block's length must not depend on the tokens drawn for it, or the output is biased.
        # Nor is a model's confidence worth waiting for a device.
        self._by_confidence = isinstance(job.rule, Strict) and not (job.on_device and drafter.seconds(1, 1))
        self._threads = torch.get_num_threads()
        self._resting: tuple[int, float] | None = None  # the rows at which drafting does not pay, and a round's credit
        self._rate = 0.0
        self._guess = self._shown = Draft([])  # the last draft, and the part of it that was verified
        self._resumed = False
        self._timed: tuple[float, float] | None = None  # when this round's verifying began, and what it should take

    @cached_property
    def _drafting(self) -> Drafting:
        return self.drafter.begin(self.job)

    def draft(self, rows: list[Request]) -> Draft:
        experience = self.experience
        # Until the next probe nothing is learned, so the answer stands. A small model's step would feel the asking.
        if self._resting and self._resting[0] == len(rows) and experience.credit < 0:
            experience.credit += self._resting[1]
            return Draft([[] for _ in rows])
        verifying, drafting = self._seconds(len(rows))
        self._rate, size = self._best_size(len(rows))
        # A probe is drafted, and held against the token that the verifier writes anyway.
        probing = not size and experience.credit >= 0
        if not size:
            experience.credit += _PROBE_SHARE * verifying[0]
        free = not drafting[-1] and self._by_confidence  # then its confidence alone can decide
        most = self.job.largest_block if free or (size and self._by_confidence) else size or probing * _PROBE_SIZE

        self._guess = self._shown = Draft([[] for _ in rows])
        sizes = [row.room(min(most, self.job.largest_block)) for row in rows]
        if any(sizes):
            begun = time.perf_counter()
            self._guess = self._drafting.draft(rows, sizes, self._go_on if self._by_confidence else None)
            self._shown = self._trimmed(self._guess) if self._by_confidence else self._guess
            spent = time.perf_counter() - begun
            if not size:
                experience.credit -= 0 if free else spent
                experience.doubt_timing()
            elif (bare := drafting[self._guess.width]) and not self._resumed:  # catching up is not typical
                # A device is still at work when the host is done.
                experience.drafting.record(max(spent, bare) if self.job.on_device else spent, bare)
                self._timed = None if self.job.on_device else (begun + spent, verifying[self._shown.width])
        self._resumed = not size
        self._resting = None if most else (len(rows), _PROBE_SHARE * verifying[0])
        return self._shown

    def learn(self, verdicts: list[Verdict]) -> None:
        if self._resting:
            return
        if self._timed:
            (begun, expected), self._timed = self._timed, None
            self.experience.verifying.record(time.perf_counter() - begun, expected)
        guess = self._guess
        for index, (block, (kept, token)) in enumerate(zip(guess.blocks, verdicts, strict=True)):
            # The verifier's own token also judges the first drafted token that it was not shown.
            unseen = kept == len(self._shown.blocks[index]) < len(block)
            outcomes = [True] * kept + [unseen and block[kept] == token] * (kept < len(block))
            if outcomes:
                self.experience.acceptance.record(outcomes, guess.confidence[index] if guess.confidence else None)

    def _seconds(self, rows: int) -> tuple[list[float], list[float]]:
        """Of verifying and of bare drafting, for each block size from 0."""
        costs, key = self.experience.costs, (rows, self.job.largest_block, self._threads)
        if key not in costs:
            sizes = range(self.job.largest_block + 1)
            costs[key] = (
                [self.verifier.seconds(rows, size + 1) for size in sizes],
                [self.drafter.seconds(rows, size) if size else 0.0 for size in sizes],
            )
        return costs[key]

    def _best_size(self, rows: int) -> tuple[float, int]:
        """The best tokens a second that a fixed block size promises each row, and that size."""
        verifying, drafting = self._seconds(rows)
        acceptance, overhead = self.experience.acceptance, self.experience.overhead
        best, best_size = _MARGIN / verifying[0], 0
        tokens = survival = 1.0
        for size in range(1, len(verifying)):
            survival *= acceptance.at(size - 1)
            tokens += survival
            rate = tokens / (verifying[size] + overhead * drafting[size])
            if rate > best:
                best, best_size = rate, size
            elif survival < 0.05:
                break
        return best, best_size

    def _survival(self, confidence: list[float]) -> list[float]:
        """The chance that a block is kept up to each of its tokens."""
        return list(accumulate(map(self.experience.acceptance.given, confidence), mul))

    def _go_on(self, draft: Draft) -> bool:
        assert draft.confidence is not None
        size, rows = draft.width, len(draft.blocks)
        verifying, drafting = self._seconds(rows)
        open_rows = zip(draft.blocks, draft.confidence, strict=True)
        alive = sum(
            self._survival(c)[-1] for block, c in open_rows if len(block) == size and block[-1] not in self.job.eos
        )
        gain = alive / rows * self.experience.acceptance.at(size)
        cost = verifying[size + 1] - verifying[size] + self.experience.overhead * (drafting[size + 1] - drafting[size])
        return gain > self._rate * cost

    def _trimmed(self, draft: Draft) -> Draft:
        """The draft cut to the width that is best worth verifying, now that drafting it is paid for."""
        assert draft.confidence is not None
        verifying, _ = self._seconds(len(draft.blocks))
        gains = [0.0] * (draft.width + 1)
        for confidence in draft.confidence:
            for size, chance in enumerate(self._survival(confidence), 1):
                gains[size] += chance / len(draft.blocks)
        worth = [gain - self._rate * seconds for gain, seconds in zip(accumulate(gains), verifying, strict=False)]
        width = worth.index(max(worth))
        return Draft([block[:width] for block in draft.blocks])
