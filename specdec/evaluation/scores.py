"""Quality against references: sacreBLEU for translation, ROUGE for summaries, and the paper's other scores."""

import re
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from sacrebleu.metrics import BLEU
from sacrebleu.significance import PairedTest, Result

_ROUGE = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_HYPHEN = re.compile(r"(?<=\S)-(?=\S)")
_RESAMPLES = 1000
_SENTENCE_END = re.compile(r"(?:(?<=[.!?])|(?<=[.!?][\"'”’)]))\s+(?=[\"'“‘(]?[A-Z0-9])")
_ABBREVIATION = re.compile(r"\b(Mr|Mrs|Ms|Dr|Prof|St|Sen|Rep|Gov|Gen|Lt|Col|Sgt|Capt|Rev|No|vs|[A-Z])\.$")


class Scores(NamedTuple):
    values: dict[str, float]  # from 0 to 100
    signature: str  # how they were computed


def bleu(outputs: list[str], references: list[str]) -> Scores:
    metric = BLEU()
    score = metric.corpus_score(outputs, [references]).score
    return Scores({"bleu": score}, f"sacreBLEU {metric.get_signature()}")


def agreement(outputs: list[str], greedy: list[str]) -> float:
    """sacreBLEU with the verifier's own greedy output as the reference."""
    return 100.0 if outputs == greedy else BLEU(force=True).corpus_score(outputs, [greedy]).score


def moses_tokenised(texts: list[str], language: str) -> list[str]:
    from sacremoses import MosesTokenizer  # slow to import

    tokenizer = MosesTokenizer(language)
    return [tokenizer.tokenize(text, escape=False, return_str=True) for text in texts]


def paper_bleu(outputs: list[str], references: list[str]) -> dict[str, float]:
    """BLEU of tokenised text, as it is and with compounds split. Neither is comparable with sacreBLEU."""
    metric = BLEU(tokenize="none", force=True)
    split = [[_HYPHEN.sub(" ##AT##-##AT## ", text) for text in side] for side in (outputs, references)]
    return {
        "bleu_tokenised": metric.corpus_score(outputs, [references]).score,
        "bleu_compound_split": metric.corpus_score(split[0], [split[1]]).score,
    }


def p_values(outputs: Mapping[str, list[str]], baseline: list[str], references: list[str]) -> dict[str, float]:
    """How likely chance alone is to put each system's sacreBLEU so far from the baseline's, by paired bootstrap."""
    test = PairedTest([("", baseline), *outputs.items()], {"": BLEU(force=True)}, [references], "bs", _RESAMPLES)
    base, *others = (result for result in test()[1]["BLEU"] if isinstance(result, Result))
    # For no difference at all, sacrebleu gives the smallest p that it can.
    return {
        name: 1.0 if result.score == base.score else float(result.p_value or 1)
        for name, result in zip(outputs, others, strict=True)
    }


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
HEADLINE = {"bleu": "bleu", "rouge": "rouge1"}  # the one score of each metric that stands for quality
