"""sacreBLEU's metrics: BLEU, chrF and TER, and any other object of its classes."""

import logging
from itertools import zip_longest
from typing import Any

from sacrebleu import metrics
from sacrebleu.metrics import BLEU, CHRF, TER

from specdec.errors import SpecDecError
from specdec.evaluation.metrics.base import References, Score
from specdec.evaluation.metrics.languages import Language

log = logging.getLogger(__name__)


class Sacre:
    """One of sacreBLEU's metrics as one of ours."""

    def __init__(self, metric: metrics.base.Metric) -> None:
        self.metric, self.name, self.signature = metric, type(metric).__name__.lower(), ""
        self.lower_is_better = isinstance(metric, TER)

    def __call__(self, outputs: list[str], references: References) -> Score:
        """The two halves of `corpus_score`, so that the bootstrap need not count everything again."""
        streams: Any = list(zip_longest(*references))  # None where an example has fewer references than another
        statistics = self.metric._extract_corpus_statistics(outputs, streams)
        whole = self.metric._aggregate_and_compute(statistics)
        self.signature = f"sacreBLEU {'' if whole.name == 'BLEU' else whole.name + ' '}{self.metric.get_signature()}"
        return Score(whole.score, statistics, lambda totals: self.metric._compute_score_from_stats(totals).score)


def bleu(language: Language, tokenize: str | None = None, force: bool = False) -> Sacre:
    tokenize = tokenize or language.tokenizer
    try:
        return Sacre(BLEU(tokenize=tokenize, force=force))
    except RuntimeError as error:
        raise MissingTokenizerError(
            f'BLEU in this language needs the tokenizer {tokenize}: pip install "sacrebleu[{tokenize[:2]}]". '
            "Or set evaluation.tokenize=char, whose scores are not comparable with it."
        ) from error
    except OSError as error:
        raise SpecDecError(f"sacreBLEU cannot fetch its tokenizer {tokenize} ({error}). Choose another.") from error


def chrf(_: Language) -> Sacre:
    return Sacre(CHRF())


def ter(language: Language) -> Sacre:
    if language.tokenizer == "char":
        raise SpecDecError("TER counts words, and sacreBLEU cannot find them in this script. Use chrf or wer.")
    return Sacre(TER(normalized=not language.spaced, asian_support=not language.spaced))


def agreement(language: Language, tokenize: str | None = None) -> Sacre:
    """BLEU for comparing outputs with greedy's. Nobody has asked for it, so it must not need another package."""
    try:
        return bleu(language, tokenize, force=True)
    except MissingTokenizerError:
        log.warning('BLEU against greedy counts characters. For words: pip install "sacrebleu[ja,ko]".')
        return bleu(language, "char", force=True)


class MissingTokenizerError(SpecDecError):
    """MeCab, which sacreBLEU leaves to its extras, is not installed."""
