import math
from types import SimpleNamespace

import pytest
import torch

from specdec.training.drafter import DrafterModule
from specdec.training.glancing import draw_prefix_lengths, glance, mask_blocks
from tests import tiny
from tests.commands import pair
from tests.tiny import MASK

BLOCK = 6


def examples(seed=0):
    torch.manual_seed(seed)
    lengths = torch.tensor([14, 9, 2, 11])
    return torch.randint(4, tiny.VOCAB, (4, 14)), lengths


def batch():
    target, lengths = examples()
    return {"source": target.flip(1), "source_lengths": [14, 5, 8, 14], "target": target, "target_lengths": lengths}


@pytest.fixture(scope="module")
def drafter():
    def make(ratio, end=None, **model):
        masking = {"prefixes": 2, "glance_start": ratio, "glance_end": ratio if end is None else end}
        module = DrafterModule(pair() / "verifier", BLOCK, model=model, masking=masking, seed=0)
        module.trainer = SimpleNamespace(global_step=0, estimated_stepping_batches=10)
        return module

    return make


def test_prefix_lengths_are_uniform_over_a_sentence():
    torch.manual_seed(0)
    for count in (1, 3, 4):
        shares = draw_prefix_lengths(torch.full((20_000,), 5), count).flatten().bincount() / (20_000 * count)
        torch.testing.assert_close(shares, torch.full((5,), 0.2), atol=0.01, rtol=0)


def test_the_loss_covers_the_masks_up_to_and_including_eos():
    blocks = mask_blocks(torch.tensor([[7, 8, 9, 2, 1]]), torch.tensor([4]), torch.tensor([[0, 2]]), 3, MASK)
    assert blocks.tokens.tolist() == [[MASK] * 3 + [7, 8] + [MASK] * 3]
    assert blocks.masked.int().tolist() == [[1, 1, 1, 0, 0, 1, 1, 0]]
    assert blocks.labels[blocks.masked].tolist() == [7, 8, 9, 9, 2]


@pytest.mark.parametrize("shifted", [False, True])
def test_packed_examples_are_predicted_as_decoding_would_predict_each_alone(shifted):
    options = {"block_positions": True, "copy_source": True, "positions_every_layer": True, "shifted": shifted}
    network = tiny.network(block_size=BLOCK, **options)
    source, target, prefixes = torch.tensor([[5, 6, 7, 2]]), examples()[0][:1], [1, 7]
    memory = network.encode(source, [4])
    blocks = mask_blocks(target, torch.tensor([14]), torch.tensor([prefixes]), BLOCK, MASK)
    packed = network.decode(blocks.tokens, blocks.layout, source, memory)[blocks.masked]
    inputs = [torch.tensor([target[0, :length].tolist() + [MASK] * BLOCK]) for length in prefixes]
    alone = [network.decode(tokens, [tokens.shape[1]], source, memory)[0, -BLOCK:] for tokens in inputs]
    torch.testing.assert_close(packed, torch.cat(alone), atol=1e-4, rtol=0)


@pytest.mark.parametrize("ratio", [0.0, 0.3, 0.5, 0.99])
def test_each_block_reveals_the_floor_of_its_wrong_predictions_times_the_ratio(ratio):
    for seed in range(20):
        target, lengths = examples(seed)
        blocks = mask_blocks(target, lengths, draw_prefix_lengths(lengths, 3), BLOCK, MASK)
        wrong = blocks.masked & (torch.rand(blocks.masked.shape) < 0.7)
        after = glance(blocks, (blocks.labels + wrong)[blocks.masked], ratio)
        revealed = blocks.masked & ~after.masked
        for segment in range(3):
            inside = blocks.layout.segments == segment
            assert (revealed & inside).sum(1).tolist() == [
                math.floor(n * ratio) for n in (wrong & inside).sum(1).tolist()
            ]
        assert torch.equal(after.tokens, torch.where(revealed, blocks.labels, blocks.tokens))


def test_the_ratio_falls_linearly_over_training(drafter):
    assert list(map(drafter(0.5, end=0.3).glancing_ratio, (0, 0.5, 1))) == pytest.approx([0.5, 0.4, 0.3])


def dropout_masks(module, monkeypatch):
    """Which values each dropout in the decoder's passes keeps."""
    masks, passes, dropout, decode = [], [], torch.nn.functional.dropout, module.network.decode

    def recorded(x, share):
        masks.append(dropout(torch.ones_like(x), share))
        return x * masks[-1]

    def one_pass(*arguments):
        masks.clear()
        hidden = decode(*arguments)
        passes.append(torch.stack(masks))
        return hidden

    monkeypatch.setattr(torch.nn.functional, "dropout", recorded)
    monkeypatch.setattr(module.network, "decode", one_pass)
    module.loss(batch())
    return passes


def test_both_passes_share_their_dropout_masks(drafter, monkeypatch):
    first, second = dropout_masks(drafter(0.5, dropout=0.3), monkeypatch)
    assert (first == 0).any() and torch.equal(first, second)


def test_with_glancing_off_there_is_one_pass(drafter, monkeypatch):
    assert len(dropout_masks(drafter(0.0), monkeypatch)) == 1


def test_every_weight_gets_a_gradient_under_autocast(drafter):
    module = drafter(0.5, copy_source=True, block_positions=True)
    with torch.autocast("cpu", torch.bfloat16):
        loss, _ = module.loss(batch())
    loss.backward()
    assert [name for name, weight in module.named_parameters() if weight.grad is None or not weight.grad.any()] == []
