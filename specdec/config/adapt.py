"""The keys under `adapt`: training a drafter on a frozen verifier's states."""

from dataclasses import dataclass, field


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
