"""The paper's BLEU of tokenised text, as it is and with compounds split. Neither is comparable with sacreBLEU."""

import re

from sacrebleu.metrics import BLEU

from specdec.evaluation.metrics.base import References
from specdec.evaluation.metrics.sacre import Sacre

_HYPHEN = re.compile(r"(?<=\S)-(?=\S)")


class PaperBleu:
    def __init__(self, references: References, language: str | None) -> None:
        """Moses tokenises the texts by the rules of `language`. With None they are tokenised already."""
        self._moses = None
        if language is not None:
            from sacremoses import MosesTokenizer  # slow to import

            self._moses = MosesTokenizer(language)
        self._references = list(map(self.tokenised, references))

    def __call__(self, outputs: list[str]) -> dict[str, float]:
        bleu, outputs = Sacre(BLEU(tokenize="none", force=True)), self.tokenised(outputs)
        return {
            "bleu_tokenised": bleu(outputs, self._references).value,
            "bleu_compound_split": bleu(_split(outputs), list(map(_split, self._references))).value,
        }

    def tokenised(self, texts: list[str]) -> list[str]:
        return [self._moses.tokenize(text, escape=False, return_str=True) if self._moses else text for text in texts]


def _split(texts: list[str]) -> list[str]:
    return [_HYPHEN.sub(" ##AT##-##AT## ", text) for text in texts]
