import math

import pytest
import torch

from specdec.decoding.rules.base import Block
from specdec.decoding.rules.greedy import Relaxed, Strict
from specdec.models.backends.reductions import argmax, count_above

SCORES = torch.tensor([0.0, -0.5, -1.0, -4.0, -math.inf]).repeat(1, 4, 1)


@pytest.mark.parametrize(
    ("rule", "block", "kept"),
    [
        (Strict(), [0, 0, 0], 3),
        (Strict(), [0, 1, 0], 1),
        (Relaxed(3, 1.0), [2, 1, 0], 3),  # a gap of exactly tau passes
        (Relaxed(3, 0.9), [1, 2, 0], 1),
        (Relaxed(2, 9.0), [1, 2, 0], 1),
        (Relaxed(4, 9.0), [3, 3, 3], 3),
        (Relaxed(99, math.inf), [3, 4, 0], 1),  # a banned token never passes
    ],
)
def test_a_block_is_kept_up_to_its_first_failure_then_the_best_token_follows(rule, block, kept):
    passes, own = rule.verify(SCORES, Block(torch.tensor([block]), torch.tensor([3])))
    assert ([*passes[0].tolist(), False].index(False), own.tolist()) == (kept, [[0] * 4])


@pytest.mark.parametrize("size", [0, 1, 5])
def test_the_cpus_reductions_equal_pytorchs(size):
    logits = torch.randn(3, size + 1, 50, generator=torch.manual_seed(size)).round(decimals=1)[:, :size]
    thresholds = logits[..., :1]
    assert torch.equal(argmax(logits), logits.argmax(-1))
    assert torch.equal(count_above(logits, thresholds), (logits > thresholds).sum(-1))
