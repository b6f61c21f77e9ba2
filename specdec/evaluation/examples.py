"""A test set, with the metrics that judge outputs for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from specdec.errors import SpecDecError
from specdec.evaluation.metrics.paper import PaperBleu
from specdec.evaluation.reports.report import Figures
from specdec.evaluation.scorer import Scorer
from specdec.evaluation.significance import significance
from specdec.storage.cache import digest


@dataclass
class Examples:
    name: str  # among several test sets, and so of its folder; empty for one alone
    texts: list[str]
    files: list[Path]
    scorer: Scorer  # with no metrics, if there are no references
    tokenised: bool  # outputs and references are tokenised text already

    def scores(self, outputs: Mapping[str, list[str]], baselines: Sequence[str]) -> dict[str, Figures]:
        """Each system's scores, with the bootstrap against each of `baselines` and the paper's kinds of BLEU."""
        tests = significance(self.scorer, outputs, baselines)
        figures = {name: self.scorer(texts) | tests[name] for name, texts in outputs.items()}
        for name, own in figures.items():
            if "bleu_p_vs_beam" in own:
                own["p_value_vs_beam"] = own["bleu_p_vs_beam"]
            if "bleu" in own and (self.tokenised or self.scorer.language.spaced):  # Moses needs spaces
                own |= self._paper_bleu(outputs[name])
        return figures

    @cached_property
    def _paper_bleu(self) -> PaperBleu:
        return PaperBleu(self.scorer.references, None if self.tokenised else self.scorer.language.code)

    def spare(self, written: Sequence[Path]) -> None:
        """Refuse to write over a file that the examples came from."""
        for file in self.files:
            if any(other.exists() and other.samefile(file) for other in written):
                raise SpecDecError(f"This evaluation reads {file}, and would write over it. Choose another output_dir.")

    def record(self) -> dict[str, Any]:
        signatures = self.scorer.signatures
        return {
            "examples": len(self.texts),
            "signature": "\n".join(dict.fromkeys(signatures.values())) or None,
            "signatures": signatures,
            "files": {str(file): digest(file) for file in self.files},
        }
