"""The keys that say which models a run starts from, and how it trains, distils and exports."""

from dataclasses import dataclass, field


@dataclass
class VerifierConfig:
    path: str | None = None


@dataclass
class DrafterConfig:
    path: str | None = None
    inherit: str = "encoder"  # what training copies from the verifier: nothing, encoder or all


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
class ExportConfig:
    average: int = 1  # the number of best checkpoints whose weights are averaged
