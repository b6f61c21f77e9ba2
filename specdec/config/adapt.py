"""The keys under `adapt`: training a drafter on a frozen verifier's states."""

from dataclasses import dataclass, field

from specdec.errors import SpecDecError


@dataclass
class AdaptConfig:
    sources: list[str] = field(default_factory=list)  # patterns of files under data.root, in place of `input`
    held_out: int = 200  # sources kept for measuring, and at most a tenth of all

    generation_share: float = 0.3  # of trainer.max_time, at most
    recombined: float = 4.0  # when the real sources run out, this many spliced ones for each, at most
    disk_gigabytes: float = 8.0  # for the verifier's states

    kind: str = "autoregressive"  # or "heads"
    width: int = 256
    heads: int = 4
    feed_forward: int = 1024
    layers: int = 2
    block_size: int = 5  # the number of blockwise heads; and the block wherever "auto" has to be a constant
    shortlist: int | None = None  # tokens that it scores; by default enough for 99.7% of the verifier's output

    regression: float = 1.0  # the weight of the predicted state's error, beside the cross-entropy
    temperature: float = 0.7  # of the verifier's distribution, which is the target
    own_states: float = 0.5  # the share of positions that train on the drafter's own guess of the state before

    def __post_init__(self) -> None:
        if not 0 < self.generation_share < 1 or self.recombined < 0 or min(self.disk_gigabytes, self.held_out) <= 0:
            raise SpecDecError(
                "adapt needs a generation_share between 0 and 1, recombined of 0 or more, "
                "and disk_gigabytes and held_out above 0."
            )
        if self.regression < 0 or self.temperature <= 0 or not 0 <= self.own_states <= 1:
            raise SpecDecError("adapt needs a regression of 0 or more, a temperature above 0, own_states in [0, 1].")
