"""The word error rate, as jiwer computes it: edits over the references' words, with case and punctuation as given."""

from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein

from specdec.evaluation.metrics.base import References, Score
from specdec.evaluation.metrics.languages import Language


class WordErrorRate:
    """Of several references, the one that takes the fewest edits counts."""

    name, lower_is_better = "wer", True

    def __init__(self, language: Language) -> None:
        self._words = language.words
        self.signature = f"WER by RapidFuzz's edit distance over {language.units}; case and punctuation count"

    def __call__(self, outputs: list[str], references: References) -> Score:
        statistics = [
            min((Levenshtein.distance(output, words), len(words)) for words in map(self._words, wanted))
            for output, wanted in zip(map(self._words, outputs), references, strict=True)
        ]
        return Score(_rate([sum(column) for column in zip(*statistics, strict=True)]), statistics, _rate)


def _rate(totals: Sequence[float]) -> float:
    edits, words = totals
    return 100 * edits / max(words, 1)
