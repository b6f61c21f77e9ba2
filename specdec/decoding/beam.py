"""Beam search, with the semantics of `transformers`."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from specdec.decoding.job import Job
from specdec.decoding.request import Request
from specdec.decoding.runner import prefill, seats_for
from specdec.decoding.settings import Settings
from specdec.models.transformer import Transformer

_NEVER = -1e9  # the score of a beam that only fills a place


class Hypothesis(NamedTuple):
    score: float
    tokens: list[int]


class _Search:
    """The beams of one source."""

    def __init__(self, row: Request, settings: Settings, eos: frozenset[int]) -> None:
        self.row, self.settings, self.eos = row, settings, eos
        self.running = [Hypothesis(0.0, [])] + [Hypothesis(_NEVER, [])] * (settings.num_beams - 1)
        self.finished: list[Hypothesis] = []  # best first, with the length penalty applied

    def step(self, scores: list[float], choices: list[int], vocab: int) -> list[int]:
        """Take the best extensions, best first. Returns the beam that each new beam grew from."""
        row, beams = self.row, self.settings.num_beams
        row.rounds += 1
        running, parents = [], []
        for rank, (score, choice) in enumerate(zip(scores, choices, strict=True)):
            parent, token = divmod(choice, vocab)
            tokens = [*self.running[parent].tokens, token]
            if token not in self.eos and row.rounds < row.limit:
                running.append(Hypothesis(score, tokens))
                parents.append(parent)
                if len(running) == beams:
                    break
            elif rank < beams and (score > _NEVER / 2 or not self.finished):
                self.finished.append(Hypothesis(score / row.rounds**self.settings.length_penalty, tokens))
        self.finished = sorted(self.finished, key=lambda hypothesis: -hypothesis.score)[:beams]
        if not running or self._settled(running[0].score):
            row.extend(self.finished[0].tokens, self.eos)
            return []
        spare = beams - len(running)  # only with a vocabulary smaller than the beam
        self.running = running + [Hypothesis(_NEVER, running[0].tokens)] * spare
        return parents + parents[:1] * spare

    def _settled(self, best_running: float) -> bool:
        settings = self.settings
        if len(self.finished) < settings.num_beams:
            return False
        if settings.early_stopping is True:
            return True
        hopeful = settings.early_stopping == "never" and settings.length_penalty > 0
        length = self.row.limit if hopeful else self.row.rounds
        return best_running / length**settings.length_penalty <= self.finished[-1].score


def run_beams(network: Transformer, waiting: list[Request], job: Job, settings: Settings) -> Iterator[list[Request]]:
    """Decode all `waiting` rows, and yield the batch after each step."""
    beams, vocab = settings.num_beams, job.vocab_size
    candidates = min(beams * max(2, 1 + len(job.eos)), beams * vocab)  # enough that `beams` of them go on
    sources = seats_for(network, job)  # a source's beams share its one encoding
    past = network.new_cache(job.batch_size * beams, job.longest_target)

    for first in range(0, len(waiting), job.batch_size):
        searches = [_Search(row, settings, job.eos) for row in waiting[first : first + job.batch_size]]
        prefill(network, past, {i * beams + n: s.row for i, s in enumerate(searches) for n in range(beams)})
        while searches:
            rows = [search.row for search in searches]
            if rows != sources.rows:
                sources.seat(rows)
            running = [(search.row, beam) for search in searches for beam in search.running]
            past.lengths[: len(running)] = [row.seen + len(beam.tokens) for row, beam in running]
            last = network.pad([beam.tokens[-1:] or row.lead[-1:] for row, beam in running])
            scores = network.logits(network.decode(last, sources.memory, past)[:, 0]).log_softmax(-1)
            past.lengths[: len(running)] = [length + 1 for length in past.lengths[: len(running)]]

            if job.constraints.active:
                job.constraints.apply(scores, ((i, row, beam.tokens) for i, (row, beam) in enumerate(running)))
            if job.constraints.generation.renormalise:
                scores = scores.log_softmax(-1)
            scores += torch.tensor([[beam.score] for _, beam in running], device=scores.device)
            best, choices = (part.tolist() for part in scores.view(len(rows), -1).topk(candidates))

            origins = [
                index * beams + parent
                for index, search in enumerate(searches)
                for parent in search.step(best[index], choices[index], vocab)
            ]
            past.gather(dict(enumerate(origins)))
            searches = [search for search in searches if not search.row.finish_reason]
            yield rows
