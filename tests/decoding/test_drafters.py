import itertools

import pytest
import torch

from specdec.decoding.drafters.combined import CombinedDrafter
from specdec.decoding.drafters.copy import CopyDrafter
from specdec.decoding.drafters.function import FunctionDrafter
from specdec.decoding.engine import drafter_for
from specdec.decoding.request import Request, States
from specdec.decoding.settings import Settings
from specdec.errors import SpecDecError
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
    row = Request([5, 6, 7, 9, 6, 8, 4, 2], 50, tokens=output)
    assert begin(CopyDrafter(), row).draft([row], [3]).blocks == [block]


def test_a_spec_drafter_always_sees_the_masks_that_it_was_trained_with(monkeypatch):
    network, row, seen = tiny.network(block_size=4), Request([5, 6, 2], 50, tokens=[7, 8]), []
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
    row = Request(list(range(5, 20)), 50, tokens=output)
    [block] = begin(CombinedDrafter(tiny.Scripted(lambda _: [33] * 9)), row).draft([row], [4]).blocks
    assert block == ([10, 11, 12, 13] if copies else [33] * 4)


@pytest.mark.parametrize("on_device", [False, True])
def test_a_row_may_copy_while_the_models_sampled_block_ends_early(on_device):
    verifier, ending = tiny.network(), tiny.network(5, output_bias=True)
    ending.output.bias.data[tiny.EOS] = 100
    engine = tiny.engine(verifier, CombinedDrafter(drafter_for(ending)))
    engine.on_device = on_device
    settings = engine.settings({"do_sample": True, "seed": 0, "block_size": 8})
    copying, other = rows = engine.rows([[*range(5, 18), tiny.EOS], [20, tiny.EOS]], settings)
    copying.tokens = list(range(5, 15))
    with torch.inference_mode():
        draft = engine.drafter.begin(engine._job(rows, settings)).draft([copying, other], [8, 8])
    assert draft.blocks == [[15, 16, 17, tiny.EOS], [tiny.EOS]]
    assert draft.distributions.shape[1] == 4
    assert draft.distributions[0].argmax(-1).tolist() == draft.blocks[0]


def test_a_function_drafts_and_cannot_change_the_output():
    sources, settings = tiny.sources(5), {"max_new_tokens": 12}
    expected = tiny.tokens(tiny.engine(), sources, **settings)
    known = dict(zip(map(tuple, sources), expected, strict=True))

    def knowing(source, output, size):
        guess = [*known[tuple(source)][len(output) :], 5, 5]  # too long, and on past EOS
        source.clear()
        output.clear()
        return guess

    for guess in (knowing, lambda *_: [], lambda *_: itertools.repeat(7), lambda *_: torch.tensor([tiny.EOS, 4])):
        for block_size in (3, "auto"):
            engine = tiny.engine(drafter=FunctionDrafter(guess))
            assert tiny.tokens(engine, sources, block_size=block_size, **settings) == expected
    rows = tiny.decode(tiny.engine(drafter=FunctionDrafter(knowing)), sources, block_size=3, **settings)
    assert sum(row.accepted for row in rows) == sum(row.drafted for row in rows) > 0


@pytest.mark.parametrize("guessed", [None, "text", [1.0], [-1], [tiny.VOCAB], [[1]], torch.tensor([1.5])])
def test_a_function_that_returns_no_token_ids_is_told_so(guessed):
    with pytest.raises(SpecDecError, match="list of token ids, from 0 to 36"):
        tiny.decode(tiny.engine(drafter=FunctionDrafter(lambda *_: guessed)), tiny.sources(1), block_size=2)
