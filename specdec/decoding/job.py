"""What the verifier and the drafter both need to know about one call to `generate`."""

from dataclasses import dataclass

from specdec.decoding.constraints import Constraints
from specdec.decoding.rules import Rule


@dataclass(frozen=True)
class Job:
    rule: Rule
    constraints: Constraints
    start: int
    eos: frozenset[int]
    vocab_size: int  # the verifier's

    # The sizes that caches are allocated for.
    batch_size: int
    longest_source: int
    longest_target: int
    largest_block: int
