import pytest

from specdec.decoding.drafters.combined import CombinedDrafter
from specdec.decoding.drafters.copy import CopyDrafter
from specdec.decoding.engine import drafter_for
from specdec.decoding.row import Row, States
from specdec.decoding.settings import Settings
from tests import tiny
from tests.tiny import MASK


def begin(drafter, row):
    return drafter.begin(tiny.engine(drafter=drafter)._job([row], Settings(block_size=4)))


@pytest.mark.parametrize(
    ("output", "block"),
    [
        ([], [5, 6, 7]),
        ([9, 6], [8, 4, 2]),  # the longer match wins over the earlier
        ([30, 6], [7, 9, 6]),  # of equal matches, the nearer
        ([5, 30], [7, 9, 6]),  # after a word that is not in the source: as if it replaced one
        ([8, 4], [2]),
    ],
)
def test_copying_goes_on_after_the_longest_match(output, block):
    row = Row([5, 6, 7, 9, 6, 8, 4, 2], 50, tokens=output)
    assert begin(CopyDrafter(), row).draft([row], [3]).blocks == [block]


def test_a_spec_drafter_always_sees_the_masks_that_it_was_trained_with(monkeypatch):
    network, row, seen = tiny.network(block_size=4), Row([5, 6, 2], 50, tokens=[7, 8]), []
    decode = network.decode
    monkeypatch.setattr(network, "decode", lambda tokens, *rest: seen.append(tokens.tolist()) or decode(tokens, *rest))
    drafting = begin(drafter_for(network.requires_grad_(False)), row)
    [short], [long] = drafting.draft([row], [2]).blocks, drafting.draft([row], [9]).blocks
    assert seen == [[[7, 8, MASK, MASK, MASK, MASK]]] * 2
    assert (short, len(long)) == (long[:2], 4)


def test_a_state_drafter_guesses_the_same_after_missed_rounds_as_from_scratch():
    verifier = tiny.network().requires_grad_(False)
    drafter = tiny.drafter("states", verifier, lambda network: network.requires_grad_(False))
    engine = tiny.engine(verifier, drafter)
    settings = engine.settings({"block_size": 0, "min_new_tokens": 14, "max_new_tokens": 20})
    rows = engine.rows(tiny.sources(3), settings)
    job = engine._job(rows, Settings(block_size=4))
    following = drafter.begin(job)
    for row in rows:
        row.states = States()
    for number, batch in zip(range(12), engine.rounds(rows, settings), strict=False):
        if number % 5 < 2:
            assert following.draft(batch, [4] * 3).blocks == drafter.begin(job).draft(batch, [4] * 3).blocks


@pytest.mark.parametrize(("output", "copies"), [([5, 6, 7, 8, 9], True), ([30, 31], False)])
def test_copying_takes_the_round_from_a_model_only_on_a_long_match(output, copies):
    row = Row(list(range(5, 20)), 50, tokens=output)
    [block] = begin(CombinedDrafter(tiny.Scripted(lambda _: [33] * 9)), row).draft([row], [4]).blocks
    assert block == ([10, 11, 12, 13] if copies else [33] * 4)
