"""One metric against one reference for each output."""

from functools import partial
from typing import NamedTuple

from specdec.evaluation.scorer import Scorer


class Scores(NamedTuple):
    values: dict[str, float]


def _score(metric: str, outputs: list[str], references: list[str]) -> Scores:
    return Scores(Scorer([metric], [[reference] for reference in references])(outputs))


bleu = partial(_score, "bleu")
METRICS = {"bleu": bleu, "rouge": partial(_score, "rouge")}
