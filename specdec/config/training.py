"""The keys that say which models a run starts from, and how it trains, distils and exports."""

from dataclasses import dataclass, field
from typing import Any

from specdec.errors import SpecDecError, unknown

OPTIMISERS = ("adamw", "muon")
SCHEDULES = ("inverse_sqrt", "linear")


@dataclass
class VerifierConfig:
    path: str | None = None
    revision: str | None = None  # a branch, tag or commit of a model on the Hugging Face Hub


@dataclass
class DrafterConfig:
    path: str | None = None
    function: dict[str, Any] | None = None  # `_target_` and its arguments: a drafter of one's own
    inherit: str = "encoder"  # what training copies from the verifier: nothing, encoder or all

    @property
    def named(self) -> str | None:
        return None if not self.path or self.path.lower() == "none" else self.path


@dataclass
class OptimisationConfig:
    optimiser: str = "adamw"
    learning_rate: float = 5e-4
    warmup_steps: int = 4000
    schedule: str = "inverse_sqrt"  # after the warm-up; "linear" reaches zero at the last step
    betas: list[float] = field(default_factory=lambda: [0.9, 0.98])
    epsilon: float = 1e-8
    weight_decay: float = 0.01
    label_smoothing: float = 0.1
    tokens_per_update: int | None = None  # over all devices; accumulation follows from it

    def __post_init__(self) -> None:
        if self.optimiser not in OPTIMISERS:
            raise unknown("optimiser", self.optimiser, OPTIMISERS)
        if self.schedule not in SCHEDULES:
            raise unknown("schedule", self.schedule, SCHEDULES)
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise SpecDecError("optimisation.betas must be two numbers in [0, 1), as in [0.9,0.98].")
        if self.learning_rate <= 0 or self.warmup_steps < 0 or not 0 <= self.label_smoothing < 1:
            raise SpecDecError(
                "optimisation needs a learning_rate above 0, warmup_steps of 0 or more, and label_smoothing in [0, 1)."
            )
        if min(self.weight_decay, self.epsilon) < 0:
            raise SpecDecError("optimisation.weight_decay and optimisation.epsilon must be at least 0.")
        if self.tokens_per_update is not None and self.tokens_per_update < 1:
            raise SpecDecError(f"optimisation.tokens_per_update must be at least 1, not {self.tokens_per_update}.")


@dataclass
class MaskingConfig:
    prefixes: int = 1  # drawn from each sentence
    glance_start: float = 0.5  # the share of wrong predictions that is revealed, at the first step and the last
    glance_end: float = 0.3
    decay: float = 1.0  # each position of a block weighs this much of the one before

    def __post_init__(self) -> None:
        if self.prefixes < 1 or self.decay <= 0 or not (0 <= self.glance_start < 1 and 0 <= self.glance_end < 1):
            raise SpecDecError("masking needs prefixes of 1 or more, a decay above 0, and glancing ratios in [0, 1).")


@dataclass
class ValidationConfig:
    num_beams: int = 1  # for a verifier's score
    batch_size: int = 128
    keep_best: int = 0  # checkpoints, of which the best becomes the model; with none, the last weights do
    samples: int = 8  # outputs in the logged table

    def __post_init__(self) -> None:
        if min(self.keep_best, self.samples) < 0:
            raise SpecDecError("validation.keep_best and validation.samples must be at least 0.")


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
