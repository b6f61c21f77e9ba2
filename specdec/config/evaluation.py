"""The keys under `evaluation`, `tuning` and `analysis`."""

from dataclasses import dataclass, field


@dataclass
class EvaluationConfig:
    split: str = "test"
    systems: list[str] = field(default_factory=lambda: ["greedy", "beam", "specdec", "specdec_relaxed"])
    metric: str = "bleu"  # or rouge, or none
    num_beams: int = 5
    beta: int = 5
    tau: float = 3.0
    all_scores: bool = False  # print the paper's scores too; the reports always hold them
    tokenised: bool = False  # the corpus is tokenised already, so tokenised BLEU takes it as it is
    traces: int = 12  # examples that report.html shows round by round


@dataclass
class TuningConfig:
    budget: float = 0.3  # points of BLEU, or of ROUGE-1, that may be lost
    baseline: str = "beam"  # or greedy
    betas: list[int] = field(default_factory=lambda: [2, 3, 5])
    taus: list[float] = field(default_factory=lambda: [0.5, 1.0, 2.0, 3.0])
    block_sizes: list[int] | None = None  # by default the drafter's own, half of it, and the most that it drafts


@dataclass
class AnalysisConfig:
    kind: str = "all"
    betas: list[int] = field(default_factory=lambda: [2, 3, 5])
    taus: list[float] = field(default_factory=lambda: [0.5, 1.0, 2.0, 3.0, 5.0])
    batch_sizes: list[int] = field(default_factory=lambda: [1, 2, 4, 8, 16, 32])
