"""GLEU for grammatical error correction (Napoles et al., 2016), as JFLEG's leader board computes it.

It is BLEU with a penalty for each n-gram of the source that the output keeps and the reference does not.
"""

from collections import Counter
from typing import Any

import numpy as np

from specdec.evaluation.metrics.base import References, Score
from specdec.evaluation.metrics.languages import Language

_ORDERS = (1, 2, 3, 4)
_DRAWS = 500  # each takes one reference of each example; the score is their mean
_SEED_STEP = 101  # JFLEG's script seeds its draws with the multiples of this


class Gleu:
    name = "gleu"

    def __init__(self, language: Language) -> None:
        self._words = language.words
        self.signature = f"GLEU (Napoles et al., 2016) over {language.units}, {_DRAWS} draws of references"

    def __call__(self, outputs: list[str], references: References, sources: list[str]) -> Score:
        counts = [  # for each example, (references, counts)
            np.array([_counts(*map(self._words, (source, output, reference))) for reference in wanted])
            for source, output, wanted in zip(sources, outputs, references, strict=True)
        ]
        sizes = np.array([len(own) for own in counts])
        firsts, every = sizes.cumsum() - sizes, np.concatenate(counts)
        draws = (np.random.RandomState([draw * _SEED_STEP]).random_sample(len(sizes)) for draw in range(_DRAWS))
        scores = [_gleu(every[firsts + (draw * sizes).astype(int)].sum(0)) for draw in draws]
        return Score(float(np.mean(scores)), [own.mean(0) for own in counts], _gleu)


def _counts(source: list[str], output: list[str], reference: list[str]) -> list[int]:
    """The two lengths; then for each order the output's n-grams that are right, and all of them."""
    counts = [len(output), len(reference)]
    for order in _ORDERS:
        given, written, wanted = (_ngrams(words, order) for words in (source, output, reference))
        uncorrected = sum(count for ngram, count in (written & given).items() if ngram not in wanted)
        counts += [max((written & wanted).total() - uncorrected, 0), written.total()]
    return counts


def _ngrams(words: list[str], order: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(words[start:] for start in range(order)), strict=False))


def _gleu(totals: Any) -> float:
    if not totals.all():
        return 0.0
    brevity = min(0, 1 - totals[1] / totals[0])
    return float(100 * np.exp(brevity + np.log(totals[2::2] / totals[3::2]).mean()))
