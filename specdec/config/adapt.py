"""The keys under `adapt`: training a drafter on a frozen verifier's states."""

from dataclasses import dataclass, field
from typing import Annotated

from specdec.checks import Check, Count, NonNegative, Positive, Probability, check_fields

_Part = Annotated[float, Check(lambda share: 0 < share < 1, "a number between 0 and 1")]


@dataclass
class AdaptConfig:
    sources: list[str] = field(default_factory=list)  # patterns of files under data.root, in place of `input`
    held_out: Count = 200  # sources kept for measuring, and at most a tenth of all

    generation_share: _Part = 0.3  # of trainer.max_time, at most
    recombined: NonNegative = 4.0  # when the real sources run out, this many spliced ones for each, at most
    disk_gigabytes: Positive = 8.0  # for the verifier's states

    kind: str = "autoregressive"  # or "heads"
    width: int = 256
    heads: int = 4
    feed_forward: int = 1024
    layers: int = 2
    block_size: int = 5  # the number of blockwise heads; and the block wherever "auto" has to be a constant
    shortlist: int | None = None  # tokens that it scores; by default enough for 99.7% of the verifier's output

    regression: NonNegative = 1.0  # the weight of the predicted state's error, beside the cross-entropy
    temperature: Positive = 0.7  # of the verifier's distribution, which is the target
    own_states: Probability = 0.5  # the share of positions that train on the drafter's own guess of the state before

    def __post_init__(self) -> None:
        check_fields(self, "adapt.")
