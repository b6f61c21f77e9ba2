"""What the verifier and the drafter both need to know about one call to `generate`."""

from dataclasses import dataclass

from torch import Tensor

from specdec.decoding.device_constraints import constrain
from specdec.decoding.logits_processors import Constraints
from specdec.decoding.request import Draft, Request
from specdec.decoding.rules.greedy import Rule, Strict


@dataclass(frozen=True)
class Job:
    rule: Rule
    constraints: Constraints
    prompted: bool  # the verifier is a decoder alone
    eos: frozenset[int]
    vocab_size: int  # the verifier's
    on_device: bool  # drafts stay there until the verdicts are read, so the host waits once a round

    # The sizes that caches are allocated for.
    batch_size: int
    longest_source: int
    longest_target: int  # with its prompt
    largest_block: int

    @property
    def plainly_greedy(self) -> bool:
        """Whether a drafter's choice is just its best score."""
        return isinstance(self.rule, Strict) and not self.constraints.active

    def constrain_within(self, scores: Tensor, rows: list[Request], draft: Draft) -> None:
        """Change (rows, block + 1, vocab) in place: position n follows the first n tokens of its block."""
        if self.on_device and self.constraints.active:
            constrain(self.constraints, scores, rows, draft, within=True)
        else:
            self.constraints.apply_within(scores, rows, draft.blocks)

    def constrain_after(self, scores: Tensor, rows: list[Request], draft: Draft) -> None:
        """Change (rows, vocab) in place, for the position after each row's block."""
        if self.on_device and self.constraints.active:
            constrain(self.constraints, scores[:, None], rows, draft, within=False)
        else:
            self.constraints.apply_after(scores, rows, draft.blocks)
