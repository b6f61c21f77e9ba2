"""What a drafter must do. Exactness never rests on it: a wrong draft costs only time."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from specdec.decoding.job import Job
from specdec.decoding.request import UNREAD, Draft, Request
from specdec.decoding.rules.greedy import best_tokens

GoOn = Callable[[Draft], bool]


class Drafting(Protocol):
    """A drafter at work on one job. Whatever it caches lives here, so that jobs can run side by side."""

    def draft(self, rows: list[Request], sizes: list[int], go_on: GoOn | None = None) -> Draft:
        """Guess up to `sizes[i]` tokens after those of `rows[i]`. It may not have seen the latest rounds.

        With `go_on`, the draft carries confidences, and a drafter that pays for each token asks before the next.
        """


class Drafter(Protocol):
    block_size: int  # for "auto" wherever the block size can change the output
    largest_block: int  # the most that "auto" may try
    reads_states: bool  # whether `Request.states` must be kept for it

    def begin(self, job: Job) -> Drafting: ...

    def seconds(self, rows: int, size: int) -> float:
        """Roughly what drafting `size` tokens for `rows` rows takes on this machine, encoding aside."""


def in_vocabulary(scores: Tensor, vocab_size: int) -> Tensor:
    """A drafter's scores over the verifier's vocabulary. Tokens that it lacks get no probability."""
    missing = vocab_size - scores.shape[-1]
    return torch.nn.functional.pad(scores, (0, missing), value=-torch.inf) if missing else scores


def draft_in_order(
    scores_after: Callable[[Draft, int], Tensor],
    job: Job,
    rows: list[Request],
    sizes: list[int],
    go_on: GoOn | None,
    shortlist: Tensor | None = None,
) -> Draft:
    """Choose a block token by token, under the job's constraints and by its rule.

    `scores_after(draft, n)` gives (rows, vocab) scores for position n, after the blocks so far. With a
    `shortlist` it scores just those tokens.
    """
    draft = Draft([[] for _ in rows], [[] for _ in rows] if go_on else None, eos=job.eos)
    distributions = []
    wanted = [size > 0 for size in sizes]
    for position in range(max(sizes)):
        scores = scores_after(draft, position)
        if shortlist is not None and job.plainly_greedy:
            tokens = shortlist[best_tokens(scores)]
        else:
            if shortlist is not None:
                scores = scores.new_full((len(rows), job.vocab_size), -torch.inf).index_copy_(1, shortlist, scores)
            scores = in_vocabulary(scores, job.vocab_size)
            job.constrain_after(scores, rows, draft)
            tokens, distribution = job.rule.propose(scores, rows, wanted)
            distributions += [] if distribution is None else [distribution]
        if job.on_device:
            draft.unread = torch.cat([*([] if draft.unread is None else [draft.unread]), tokens[:, None]], dim=1)
        sureness = scores.softmax(-1).amax(-1).tolist() if go_on else []
        for index, token in enumerate([UNREAD] * len(rows) if job.on_device else tokens.tolist()):
            if wanted[index]:
                draft.blocks[index].append(token)
                if draft.confidence is not None:
                    draft.confidence[index].append(sureness[index])
                wanted[index] = token not in job.eos and position + 1 < sizes[index]
        if not any(wanted) or (go_on and not go_on(draft)):
            break
    if distributions:
        draft.distributions = torch.stack(distributions, dim=1)
    return draft
