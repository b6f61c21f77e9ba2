"""Quality against references: sacreBLEU for translation, ROUGE for summaries."""

import re
from statistics import fmean
from typing import NamedTuple

from sacrebleu.metrics import BLEU

_ROUGE = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_SENTENCE_END = re.compile(r"(?:(?<=[.!?])|(?<=[.!?][\"'”’)]))\s+(?=[\"'“‘(]?[A-Z0-9])")
_ABBREVIATION = re.compile(r"\b(Mr|Mrs|Ms|Dr|Prof|St|Sen|Rep|Gov|Gen|Lt|Col|Sgt|Capt|Rev|No|vs|[A-Z])\.$")


class Scores(NamedTuple):
    values: dict[str, float]  # from 0 to 100
    signature: str  # how they were computed


def bleu(outputs: list[str], references: list[str]) -> Scores:
    metric = BLEU()
    score = metric.corpus_score(outputs, [references]).score
    return Scores({"bleu": score}, f"sacreBLEU {metric.get_signature()}")


def rouge(outputs: list[str], references: list[str]) -> Scores:
    from rouge_score.rouge_scorer import RougeScorer  # slow to import

    scorer = RougeScorer(_ROUGE, use_stemmer=True)
    pairs = zip(references, outputs, strict=True)
    scores = [scorer.score(sentence_lines(reference), sentence_lines(output)) for reference, output in pairs]
    values = {name: 100 * fmean(score[name].fmeasure for score in scores) for name in _ROUGE}
    return Scores(values, "rouge-score F1, stemmed; Lsum splits at line breaks and sentence ends")


def sentence_lines(text: str) -> str:
    """One sentence a line, as ROUGE-Lsum wants. NLTK's splitter would need a download."""

    def line_break(end: re.Match[str]) -> str:
        return end[0] if _ABBREVIATION.search(text, max(0, end.start() - 8), end.start()) else "\n"

    return _SENTENCE_END.sub(line_break, text)


METRICS = {"bleu": bleu, "rouge": rouge}
