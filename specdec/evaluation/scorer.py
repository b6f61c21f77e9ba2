"""`Scorer`: any number of metrics, bound to one set of references."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, count
from typing import Any

import sacrebleu.metrics.base
from sacrebleu.metrics import BLEU

from specdec.errors import SpecDecError, unknown
from specdec.evaluation.metrics import sacre
from specdec.evaluation.metrics.base import Metric, References, Score
from specdec.evaluation.metrics.error_rate import WordErrorRate
from specdec.evaluation.metrics.gleu import Gleu
from specdec.evaluation.metrics.languages import Language
from specdec.evaluation.metrics.rouge import Rouge

METRICS: dict[str, Callable[..., Any]] = {
    "bleu": sacre.bleu,
    "chrf": sacre.chrf,
    "ter": sacre.ter,
    "rouge": Rouge,
    "gleu": Gleu,
    "wer": WordErrorRate,
}


class Scorer:
    """Scores one system's outputs at a time.

    metrics: names from `METRICS`, objects of sacreBLEU's classes, or any `Metric`.
    references: with None there is nothing to score by, and only the metrics' names are checked.
    language: the references' code. With none, or a name that is no code, their script decides.
    tokenize: sacreBLEU's tokenizer for `bleu`, in place of the language's.
    """

    def __init__(
        self,
        metrics: Sequence[Any],
        references: References | None,
        sources: list[str] | None = None,
        *,
        language: str | None = None,
        tokenize: str | None = None,
    ) -> None:
        for name in metrics:
            if isinstance(name, str) and name not in METRICS:
                raise unknown("metric", name, METRICS)
        if tokenize not in (None, *BLEU.TOKENIZERS):
            raise unknown("tokenizer", tokenize, BLEU.TOKENIZERS)
        self.references, self.sources, self.tokenize = references or [], sources, tokenize
        self.language = Language.of(language, chain.from_iterable(self.references))
        self.metrics = [] if references is None else list(map(self._built, metrics))
        self.makers: dict[str, Metric] = {}  # of each figure, once something has been scored
        self._known: dict[tuple[str, ...], dict[str, Score]] = {}  # strict decoding writes what greedy does

    def __call__(self, outputs: list[str]) -> dict[str, float]:
        return {figure: score.value for figure, score in self.scores(outputs).items()}

    def scores(self, outputs: list[str]) -> dict[str, Score]:
        """By figure. Where two metrics use one name, the second's becomes `name_2`."""
        if tuple(outputs) not in self._known:
            scores: dict[str, Score] = {}
            for metric in self.metrics:
                for name, score in self._apply(metric, outputs).items():
                    figure = next(one for one in chain([name], (f"{name}_{n}" for n in count(2))) if one not in scores)
                    scores[figure], self.makers[figure] = score, metric
            self._known[tuple(outputs)] = scores
        return self._known[tuple(outputs)]

    @property
    def headlines(self) -> list[str]:
        """The first figure of each metric."""
        return [next(figure for figure, maker in self.makers.items() if maker is metric) for metric in self.metrics]

    @property
    def signatures(self) -> dict[str, str]:
        """How each figure was computed."""
        return {figure: str(getattr(maker, "signature", _name(maker))) for figure, maker in self.makers.items()}

    def lower_is_better(self, figure: str) -> bool:
        return getattr(self.makers[figure], "lower_is_better", False)

    def _built(self, metric: Any) -> Metric:
        if isinstance(metric, str):
            metric = sacre.bleu(self.language, self.tokenize) if metric == "bleu" else METRICS[metric](self.language)
        elif isinstance(metric, sacrebleu.metrics.base.Metric):
            metric = sacre.Sacre(metric)
        try:
            inspect.signature(metric).bind([], [], **self._extras(metric))
        except TypeError as error:
            raise SpecDecError(
                f"The metric {_name(metric)} cannot be called with outputs and references: {error}."
            ) from error
        return metric

    def _extras(self, metric: Metric) -> dict[str, list[str]]:
        wanted = self.sources is not None and "sources" in inspect.signature(metric).parameters
        return {"sources": list(self.sources or ())} if wanted else {}

    def _apply(self, metric: Metric, outputs: list[str]) -> dict[str, Score]:
        # Copies, since a metric may normalise its arguments in place.
        result = metric(list(outputs), list(map(list, self.references)), **self._extras(metric))
        values = result if isinstance(result, Mapping) and result else {_name(metric): result}
        try:
            return {str(name): _as_score(value, len(outputs)) for name, value in values.items()}
        except (TypeError, ValueError) as error:
            raise SpecDecError(
                f"The metric {_name(metric)} gave {result!r:.80}. "
                f"It must give a finite number, one for each of the {len(outputs):,} examples, or such figures by name."
            ) from error


def _as_score(value: Any, examples: int) -> Score:
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's or PyTorch's
    if isinstance(value, list | tuple) and len(value) == examples:
        value = Score.mean(list(map(float, value)))
    score = value if isinstance(value, Score) else Score(value + 0.0)
    if not math.isfinite(score.value):
        raise ValueError(score.value)
    return score


def _name(metric: Any) -> str:
    maker = getattr(metric, "func", metric)  # what `_partial_: true` has wrapped
    return getattr(metric, "name", None) or getattr(maker, "__name__", type(maker).__name__).lower()
