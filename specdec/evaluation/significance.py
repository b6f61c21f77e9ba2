"""Whether systems differ by more than chance: sacreBLEU's paired bootstrap, for the figures of any metric."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from sacrebleu.metrics.base import Signature
from sacrebleu.significance import PairedTest

from specdec.evaluation.scorer import Scorer

RESAMPLES = 1000
SIGNIFICANT = 0.05


def significance(
    scorer: Scorer, outputs: Mapping[str, list[str]], baselines: Sequence[str]
) -> dict[str, dict[str, float]]:
    """For each system, `<figure>_ci` (half its 95% interval) and `<figure>_p_vs_<baseline>` (two-sided)."""
    texts = {name: tuple(own) for name, own in outputs.items()}
    distinct = {own: scorer.scores(list(own)) for own in texts.values()}  # equal outputs are resampled once
    found: dict[str, dict[str, float]] = {name: {} for name in outputs}
    for figure in scorer.makers:
        scores = {own: figures[figure] for own, figures in distinct.items()}
        if any(score.statistics is None for score in scores.values()):
            continue
        metric: Any = _Counted(next(iter(scores.values())).from_totals)
        for baseline in baselines:
            order = list(dict.fromkeys([texts[baseline], *scores]))
            systems: Any = [("", scores[own].statistics) for own in order]
            _, tested = PairedTest(systems, {"": metric}, None, "bs", RESAMPLES)()
            results: dict[Any, Any] = dict(zip(order, tested[""], strict=True))
            for name, own in texts.items():
                found[name][f"{figure}_ci"] = float(results[own].ci)
                if name != baseline:  # for no difference at all, sacreBLEU gives the smallest p that it can
                    same = scores[own].value == scores[texts[baseline]].value
                    found[name][f"{figure}_p_vs_{baseline}"] = 1.0 if same else float(results[own].p_value)
    return found


class _Counted:
    """What `PairedTest` asks of a metric, for one whose statistics are counted already and stand in for the outputs."""

    def __init__(self, from_totals: Any) -> None:
        self._from_totals = from_totals
        self._known: dict[bytes, SimpleNamespace] = {}  # every pair of systems meets the same resamples

    def _extract_corpus_statistics(self, statistics: Any, references: None) -> Any:
        return statistics

    def _aggregate_and_compute(self, statistics: Any) -> SimpleNamespace:
        return self._compute_score_from_stats(np.sum(statistics, axis=0))

    def _compute_score_from_stats(self, totals: Any) -> SimpleNamespace:
        if (key := totals.tobytes()) not in self._known:
            self._known[key] = SimpleNamespace(name="", score=self._from_totals(totals))
        return self._known[key]

    def get_signature(self) -> Signature:
        return Signature({"num_refs": -1})
