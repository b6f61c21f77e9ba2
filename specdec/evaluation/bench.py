"""Models and examples, loaded once, on which any number of systems can be timed and scored."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specdec.api.decoder import Decoder
from specdec.cluster.ranks import Ranks
from specdec.decoding.request import Request
from specdec.evaluation.provenance import provenance
from specdec.evaluation.rounds import tokens_per_round
from specdec.evaluation.scores import HEADLINE, METRICS, agreement
from specdec.evaluation.systems import System
from specdec.evaluation.timing import take_turns
from specdec.storage.cache import digest

BASELINES = ("greedy", "beam")

_TURNS = 50  # at most; a longer turn lets a small model's weights stay in the processor's cache, as in real use
_BATCHES_A_TURN = 4  # at least, so that finished rows have waiting ones to give their places to

Figures = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """What one system made of each example, in the order of the input."""

    rows: list[Request]
    texts: list[str]
    seconds: list[float]


@dataclass
class Bench:
    decoder: Decoder
    texts: list[str]
    sources: list[list[int]]
    references: list[str] | None
    files: list[Path]
    metric: str
    ranks: Ranks
    signature: str | None = None  # of the metric, once it has scored something

    @property
    def quality(self) -> str:
        """The figure that stands for quality."""
        return "bleu_vs_greedy" if self.references is None else HEADLINE[self.metric]

    def system(self, settings: Mapping[str, Any], verify: bool = True) -> System:
        return System(self.decoder.engine, self.decoder.engine.settings(settings), verify)

    def run(self, systems: Mapping[str, System], turn: int = 0) -> dict[str, Outcome]:
        """Every rank decodes its share and gets the whole.

        Sources go in order of length. A turn then holds similar ones, so its time says what that length costs.
        """
        order = sorted(range(len(self.sources)), key=lambda index: len(self.sources[index]))
        places = sorted(range(len(order)), key=order.__getitem__)
        share = [self.sources[index] for index in self.ranks.share(order)]
        batch = max(system.settings.batch_size or 1 for system in systems.values())
        turn = turn or max(len(share) // _TURNS, batch * _BATCHES_A_TURN if batch > 1 else 1)

        for system in systems.values() if batch > 1 else ():
            system(share[:batch])  # a new shape has first-time costs, which a warm-up on one source does not meet

        outcomes = {}
        for name, timed in take_turns(systems, share, turn, hidden=not self.ranks.first).items():
            whole = self.ranks.collect(list(zip(timed.outputs, timed.each, strict=True)))
            rows, seconds = [whole[place][0] for place in places], [whole[place][1] for place in places]
            outcomes[name] = Outcome(rows, [self.decoder.result(row).text for row in rows], seconds)
        return outcomes

    def figures(self, outcomes: Mapping[str, Outcome]) -> dict[str, Figures]:
        """Each system's speed and scores. `outcomes` has one named greedy, which all are held against."""
        greedy, count, results = outcomes["greedy"], len(self.sources), {}
        baselines = {name: sum(outcomes[name].seconds) for name in BASELINES if name in outcomes}
        for name, outcome in outcomes.items():
            rows, seconds = outcome.rows, sum(outcome.seconds)
            tokens, rounds = sum(len(row.tokens) for row in rows), sum(row.rounds for row in rows)
            results[name] = {
                "ms_per_example": 1000 * seconds / count,
                "ms_per_token": 1000 * seconds / tokens,
                **{f"speed_up_vs_{baseline}": theirs / seconds for baseline, theirs in baselines.items()},
                "tokens_per_round": tokens_per_round(rows),
                "same_as_greedy": sum(a.tokens == b.tokens for a, b in zip(rows, greedy.rows, strict=True)) / count,
                "bleu_vs_greedy": agreement(outcome.texts, greedy.texts),
                "tokens": tokens,
                "rounds": rounds,
                "drafted": sum(row.drafted for row in rows),
                "accepted": sum(row.accepted for row in rows),
            }
            if self.references is not None:
                scores, self.signature = METRICS[self.metric](outcome.texts, self.references)
                results[name] |= scores
        return results

    def record(self) -> dict[str, Any]:
        """What lies behind any figure that was measured here."""
        return {
            "examples": len(self.sources),
            "ranks": self.ranks.size,
            "signature": self.signature,
            "files": {str(file): digest(file) for file in self.files},
            **provenance(self.decoder.engine.verifier.device, self.decoder.kernels),
        }
