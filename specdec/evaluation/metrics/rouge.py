"""ROUGE, by rouge-score. Its tokenizer drops every letter outside ASCII, so other languages than English get ours."""

import regex

from specdec.evaluation.metrics.base import References, Score
from specdec.evaluation.metrics.languages import UNSPACED, Language

_KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_WORD = regex.compile(rf"{UNSPACED}\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--{UNSPACED}]+", regex.V1)
_SENTENCE_END = regex.compile(
    r"(?<=[.!?؟।][\"'”’)]?)\s+(?=[\"'“‘(«„¿¡]?[\p{Lu}\p{Lo}0-9])|(?<=[。！？][”」]?)(?![”」])\s*(?=\S)"
)
_ABBREVIATION = regex.compile(r"\b(Mr|Mrs|Ms|Dr|Prof|St|Sen|Rep|Gov|Gen|Lt|Col|Sgt|Capt|Rev|No|vs|\p{Lu})\.$")


class Rouge:
    """F1, against whichever of an example's references gives the best."""

    def __init__(self, language: Language) -> None:
        from rouge_score import rouge_scorer, tokenizers  # slow to import

        self._english = tokenizers.DefaultTokenizer(use_stemmer=True)
        self._scorer = rouge_scorer.RougeScorer(_KINDS, tokenizer=self._english if language.english else self)
        words = "" if language.english else ", words of any script"
        self.signature = f"rouge-score F1, stemmed{words}; Lsum splits at line breaks and sentence ends"

    def __call__(self, outputs: list[str], references: References) -> dict[str, Score]:
        scores = [
            self._scorer.score_multi(list(map(sentence_lines, wanted)), sentence_lines(output))
            for output, wanted in zip(outputs, references, strict=True)
        ]
        return {kind: Score.mean([100 * score[kind].fmeasure for score in scores]) for kind in _KINDS}

    def tokenize(self, text: str) -> list[str]:
        """Words, or characters where no spaces mark them. ASCII text gives rouge-score's own tokens."""
        words = _WORD.findall(text.lower())
        return [token for word in words for token in (self._english.tokenize(word) if word.isascii() else [word])]


def sentence_lines(text: str) -> str:
    """One sentence a line, as ROUGE-Lsum wants. NLTK's splitter would need a download."""

    def line_break(end: regex.Match) -> str:
        return end[0] if _ABBREVIATION.search(text, max(0, end.start() - 8), end.start()) else "\n"

    return _SENTENCE_END.sub(line_break, text)
