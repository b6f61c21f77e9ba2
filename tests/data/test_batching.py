import random
from itertools import islice

import numpy as np
import pytest

from specdec.data.batching import batch_stream, epoch_batches
from specdec.data.corpora.corpus import find_split
from specdec.data.prepared import Prepared, joint_vocabulary, prepare, write_prepared
from specdec.data.tokenizers import EOS, PAD


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("prepared"), random.Random(0)
    pairs = ([[10 + number] * generator.randint(1, 12) + [EOS] for _ in range(2)] for number in range(200))
    write_prepared(folder, pairs, 50)
    return Prepared(folder)


def stream(corpus, count, start=0, step=1):
    return [
        (batch["source"].tolist(), batch["seed"]) for batch in islice(batch_stream(corpus, 64, 0, start, step), count)
    ]


@pytest.mark.parametrize("tokens", [5, 64])
def test_an_epoch_has_every_pair_once_and_batches_within_the_limit(corpus, tokens):
    batches = epoch_batches(corpus, tokens, seed=0, epoch=0)
    assert sorted(np.concatenate(batches)) == list(range(len(corpus)))
    longer = np.maximum(corpus.source.lengths, corpus.target.lengths)
    assert all(len(rows) == 1 or len(rows) * longer[rows].max() <= tokens for rows in batches)


def test_the_stream_is_differently_shuffled_epochs_end_to_end(corpus):
    epochs = [[rows.tolist() for rows in epoch_batches(corpus, 64, 0, epoch)] for epoch in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    expected = [rows for epoch in epochs for rows in epoch]
    assert [[row[0] - 10 for row in source] for source, _ in stream(corpus, len(expected))] == expected


def test_ranks_and_resumed_runs_take_their_places_in_one_stream(corpus):
    whole = stream(corpus, 150)
    assert stream(corpus, 50, start=100) == whole[100:]
    assert stream(corpus, 50, start=2, step=3) == whole[2::3]


def test_resuming_does_not_replay_the_epochs_before(corpus):
    assert stream(corpus, 1, start=10**15) == stream(corpus, 2, start=10**15 - 1)[1:]


def test_rows_end_with_eos_at_their_lengths_and_are_padded_after(corpus):
    batch = next(batch_stream(corpus, 200, 0, 0, 1))
    for side in ("source", "target"):
        for row, length in zip(batch[side].tolist(), batch[f"{side}_lengths"], strict=True):
            assert row[length - 1 :] == [EOS] + [PAD] * (len(row) - length)


@pytest.mark.slow
def test_under_a_tenth_of_real_batches_is_padding(shared):
    split = find_split(shared / "multi30k/train", "en", "de")
    corpus = prepare(split, joint_vocabulary(split, 3000), 256)
    sides = corpus.source.lengths, corpus.target.lengths
    padded = sum(len(rows) * side[rows].max() for rows in epoch_batches(corpus, 1200, 0, 0) for side in sides)
    assert sum(side.sum() for side in sides) > 0.9 * padded
