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
    tokens_per_update: int | None = None  # over all devices; accumulation follows from it


@dataclass
class MaskingConfig:
    prefixes: int = 1
    glance_start: float = 0.5
    glance_end: float = 0.3
    decay: float = 1.0


@dataclass
class ValidationConfig:
    num_beams: int = 1  # for a verifier's score
    batch_size: int = 128
    keep_best: int = 0  # checkpoints, of which the best becomes the model; with none, the last weights do
    samples: int = 8  # outputs in the logged table


@dataclass
class DistillConfig:
    enabled: bool = True  # or else the references are the targets
    teacher: str | None = None  # the model that writes the targets; a drafter's is its verifier unless given
    num_beams: int = 1
    recombined: float = 0.0  # extra sources spliced from the real ones, as a multiple of their number
    batch_size: int = 256
    shard_size: int = 8192  # sources that are sorted, decoded and saved together
    keep_unfinished: bool = False  # an output that reaches the length limit is closed there, and not dropped


@dataclass
class ExportConfig:
    average: int = 1  # the number of best checkpoints whose weights are averaged
    format: str = "specdec"  # or huggingface, for a verifier that was fine-tuned from such a checkpoint
