"""The word error rate of transcripts, after Whisper's normaliser has set case, punctuation and numbers aside."""

import logging
from collections.abc import Callable
from pathlib import Path

from specdec.evaluation.metrics.base import References, Score
from specdec.evaluation.metrics.error_rate import WordErrorRate
from specdec.evaluation.metrics.languages import Language
from specdec.storage.records import read_json

log = logging.getLogger(__name__)


class NormalisedErrorRate:
    """`model` is the folder of a Whisper checkpoint, which lists British spellings with their American ones."""

    name, lower_is_better = "wer", True

    def __init__(self, language: Language, model: Path) -> None:
        from transformers.models.whisper import english_normalizer  # takes seconds

        self._rate, spellings = WordErrorRate(language), model / "normalizer.json"
        self._normalise: Callable[[str], str] = english_normalizer.BasicTextNormalizer()
        if language.english:
            if not spellings.exists():
                log.warning("There is no %s, so British and American spellings count as different words.", spellings)
            american = read_json(spellings) if spellings.exists() else {}
            self._normalise = english_normalizer.EnglishTextNormalizer(american)
        kind = "English" if language.english else "basic"
        self.signature = f"WER by RapidFuzz's edit distance over {language.units}, after Whisper's {kind} normaliser"

    def __call__(self, outputs: list[str], references: References) -> Score:
        return self._rate([*map(self._normalise, outputs)], [[*map(self._normalise, own)] for own in references])
