"""Every key of the command line, with its type. `conf/` holds the groups and experiments that fill them."""

from dataclasses import dataclass, field
from typing import Any

from specdec.decoding.settings import NAMES


@dataclass
class VerifierConfig:
    path: str | None = None


@dataclass
class DrafterConfig:
    path: str | None = None
    inherit: str = "encoder"  # what training copies from the verifier: nothing, encoder or all


@dataclass
class DataConfig:
    root: str | None = None
    train: str | None = None
    valid: str | None = None
    test: str | None = None
    source: str = "en"  # the two sides: file endings, or fields of JSON Lines
    target: str = "de"
    limit: int | None = None
    samples: dict[str, str] = field(default_factory=dict)  # a bundled stand-in for a test split that is absent
    toy: bool = False  # the default root is the generated toy corpus
    vocab_size: int = 32_000
    max_length: int = 256  # longer pairs are not trained on
    batch_tokens: int = 4096


@dataclass
class OptimisationConfig:
    optimiser: str = "adamw"
    learning_rate: float = 5e-4
    warmup_steps: int = 4000
    schedule: str = "inverse_sqrt"
    betas: list[float] = field(default_factory=lambda: [0.9, 0.98])
    epsilon: float = 1e-8
    weight_decay: float = 0.01
    label_smoothing: float = 0.1


@dataclass
class MaskingConfig:
    prefixes: int = 1
    glance_start: float = 0.5
    glance_end: float = 0.3
    decay: float = 1.0


@dataclass
class DistillConfig:
    num_beams: int = 1
    recombined: float = 0.0  # extra sources spliced from the real ones, as a multiple of their number
    batch_size: int = 256


@dataclass
class EvaluationConfig:
    split: str = "test"
    systems: list[str] = field(default_factory=lambda: ["greedy", "beam", "specdec", "specdec_relaxed"])
    metric: str = "bleu"
    num_beams: int = 5
    beta: int = 5
    tau: float = 3.0


@dataclass
class Config:
    name: str = "default"  # the experiment's
    task: str = "generate"
    output_dir: str = "outputs/${name}"
    input: str | None = None
    output: str | None = None
    seed: int = 0

    verifier: VerifierConfig = field(default_factory=VerifierConfig)
    drafter: DrafterConfig = field(default_factory=DrafterConfig)
    device: str = "auto"
    precision: str = "exact"
    drafter_precision: str = "auto"
    threads: int | None = None
    decoding: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(NAMES))
    evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)

    data: DataConfig = field(default_factory=DataConfig)
    model: dict[str, Any] = field(default_factory=dict)  # fields of `Architecture`
    optimisation: OptimisationConfig = field(default_factory=OptimisationConfig)
    masking: MaskingConfig = field(default_factory=MaskingConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)
    checkpoint_every: int = 500  # updates
    trainer: dict[str, Any] = field(default_factory=dict)  # arguments of Lightning's Trainer
    logger: dict[str, Any] = field(default_factory=dict)  # `_target_` and its arguments


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys under the dotted names that the command line gives them."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
