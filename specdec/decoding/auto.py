"""`block_size="auto"`: each round's block follows from what passes cost here and how drafts have fared.

The aim is the most tokens a second. If decoding now writes `rate` tokens a second, one more drafted position is
worth its time when the tokens that it can be expected to add exceed `rate` × that time.
"""

import time
from functools import cached_property
from itertools import accumulate
from operator import mul

import torch

from specdec.decoding.acceptance import Acceptance
from specdec.decoding.costs import PassCost
from specdec.decoding.drafters.base import Drafter, Drafting
from specdec.decoding.job import Job
from specdec.decoding.row import Draft, Row, Verdict
from specdec.decoding.rules import Strict

_MARGIN = 1.05  # drafting must promise this speed-up, since the estimates are not exact
_PROBE_SHARE = 0.01  # of the time, spent on trying a drafter that has not been paying
_PROBE_SIZE = 2
_DOUBT = 0.2  # the share of the measured overhead that each probe forgets
_MEMORY = 0.97  # the weight that a round's timing keeps in the next


class Experience:
    """What a decoder has learned of its drafter, kept from call to call. It steers only the speed."""

    def __init__(self) -> None:
        self.acceptance = Acceptance()
        self.credit = 0.0  # seconds saved up for the next probe
        self.costs: dict[tuple[int, int, int], tuple[list[float], list[float]]] = {}  # by rows, block and threads
        self._spent = self._expected = 0.0

    @property
    def overhead(self) -> float:
        """Real drafting time over that of the drafter's bare passes: its encoder, catching up, choosing tokens."""
        return self._spent / self._expected if self._expected else 1.0

    def time_drafting(self, spent: float, expected: float) -> None:
        if not self._expected:  # start from a plausible history, which the first round's encoder cannot swamp
            self._spent, self._expected = 12 * expected, 10 * expected
        spent = min(spent, 3 * expected + self._spent / 4)  # one stall of the machine must not end drafting
        self._spent, self._expected = _MEMORY * self._spent + spent, _MEMORY * self._expected + expected

    def doubt_timing(self) -> None:
        """While nothing is drafted nothing is timed, so a slow spell would otherwise be believed for good."""
        self._spent += _DOUBT * (self._expected - self._spent)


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

    @cached_property
    def _drafting(self) -> Drafting:
        return self.drafter.begin(self.job)

    def draft(self, rows: list[Row]) -> Draft:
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
            spent = time.perf_counter() - begun
            if not size:
                experience.credit -= 0 if free else spent
                experience.doubt_timing()
            elif (bare := drafting[self._guess.width]) and not self._resumed:  # catching up is not typical
                # A device is still at work when the host is done.
                experience.time_drafting(max(spent, bare) if self.job.on_device else spent, bare)
            self._shown = self._trimmed(self._guess) if self._by_confidence else self._guess
        self._resumed = not size
        self._resting = None if most else (len(rows), _PROBE_SHARE * verifying[0])
        return self._shown

    def learn(self, verdicts: list[Verdict]) -> None:
        if self._resting:
            return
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
