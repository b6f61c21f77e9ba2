"""The keys under `evaluation`."""

from dataclasses import dataclass, field


@dataclass
class EvaluationConfig:
    split: str = "test"
    systems: list[str] = field(default_factory=lambda: ["greedy", "beam", "specdec", "specdec_relaxed"])
    metric: str = "bleu"
    num_beams: int = 5
    beta: int = 5
    tau: float = 3.0
