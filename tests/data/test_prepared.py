import logging
import shutil
from typing import ClassVar

import pytest

from specdec.data import prepared
from specdec.data.corpora.corpus import find_split
from specdec.data.corpora.toy import toy_root
from specdec.data.prepared import Prepared, joint_vocabulary, prepare, run_vocabulary, write_prepared
from specdec.data.recombination import InMemory, recombine
from specdec.data.tokenizers import learn_sentencepiece
from specdec.data.tokenizers.fairseq import SubwordTokenizer
from specdec.errors import SpecDecError
from specdec.storage.cache import digest
from tests.data import writers
from tests.data.writers import PAIRS


class WordLengths:
    """Like BART's tokenizer, it puts a special token at both ends."""

    files: ClassVar = []

    def encode(self, texts):
        return [[0, *(10 + len(word) for word in text.split()), 2] for text in texts]

    encode_targets = encode


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SPECDEC_CACHE", str(tmp_path / "cache"))


def split_of(folder, pairs, write=writers.aligned):
    write(folder, pairs)
    return find_split(folder / "set", "en", "de")


def rows(corpus):
    return [(corpus.source[index], corpus.target[index]) for index in range(len(corpus))]


UNEVEN = [("a", "bb"), ("a", ""), ("", "b"), ("a bb ccc", "b"), ("a", "b b b")]


def test_dropped_pairs_are_counted_and_reported_also_from_the_cache(tmp_path, caplog):
    split = split_of(tmp_path, UNEVEN)
    prepare(split, WordLengths(), 4)
    with caplog.at_level(logging.INFO):
        corpus = prepare(split, WordLengths(), 4)
    assert rows(corpus) == [([0, 11, 2], [0, 12, 2])]
    assert "1 training pairs; dropped 2 with an empty side; dropped 2 with over 4 tokens" in caplog.text


def test_truncation_cuts_sources_to_their_eos_and_never_targets(tmp_path):
    corpus = prepare(split_of(tmp_path, UNEVEN), WordLengths(), 4, truncate=True)
    assert rows(corpus)[1:] == [([0, 11, 12, 2], [0, 11, 2])]
    assert (corpus.truncated, corpus.dropped["over 4 tokens"]) == (1, 1)


def test_workers_write_what_one_process_does(tmp_path, monkeypatch):
    monkeypatch.setattr(prepared, "_CHUNK", 100)
    split = find_split(toy_root() / "toy/train", "src", "tgt")
    tokenizer = joint_vocabulary(split, 100)
    alone = prepare(split, tokenizer, 16, workers=1)
    monkeypatch.setenv("SPECDEC_CACHE", str(tmp_path / "other"))
    together = prepare(split, tokenizer, 16, workers=3)
    assert (rows(together), together.dropped) == (rows(alone), alone.dropped)
    assert len(alone) + alone.dropped["over 16 tokens"] == 6000


def test_the_cache_follows_the_content(tmp_path):
    first = prepare(split_of(tmp_path, PAIRS), WordLengths(), 50)
    assert prepare(split_of(tmp_path, PAIRS), WordLengths(), 50).folder == first.folder
    assert rows(prepare(split_of(tmp_path, PAIRS[::-1]), WordLengths(), 50)) == rows(first)[::-1]


def test_a_fault_late_in_the_files_leaves_nothing_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(prepared, "_CHUNK", 2)
    split = split_of(tmp_path, PAIRS * 20)
    writers.save(tmp_path / "set.de", "Eins.\n" * 79)
    for make in (lambda: prepare(split, WordLengths(), 50, workers=2), lambda: joint_vocabulary(split, 100)):
        with pytest.raises(SpecDecError, match="has 79 lines"):
            make()
    assert {file.suffix for file in (tmp_path / "cache").glob("*/*")} <= {".lock"}


def test_a_corpus_with_nothing_usable_is_refused(tmp_path):
    with pytest.raises(SpecDecError, match="No training pair is usable"):
        prepare(split_of(tmp_path, PAIRS), WordLengths(), 3)
    with pytest.raises(SpecDecError, match="There is no text"):
        joint_vocabulary(split_of(tmp_path, [("", "")]), 100)


def test_the_vocabularys_sample_is_bounded_repeatable_and_from_the_whole_corpus():
    pairs = [(f"{number:05}", "abcde") for number in range(20_000)]
    assert prepared._sample(pairs, 200_000) == (pairs, 20_000)
    sample, count = prepared._sample(pairs, 30_000)
    assert (sample, count) == prepared._sample(pairs, 30_000)
    assert 1400 < len(sample) <= 3000
    assert abs(int(sample[len(sample) // 2][0]) - 10_000) < 1000


def test_binarised_ids_are_used_as_they_are_with_their_own_dictionary(tmp_path):
    split = split_of(tmp_path, [("a@@ b c", "c a@@ b")], writers.binarised)
    assert rows(prepare(split, SubwordTokenizer(tmp_path / "dict.en.txt"), 50)) == [([4, 5, 6, 2], [6, 4, 5, 2])]


@pytest.mark.parametrize("name", ["source.ids", "target.lengths", "prepared.json"])
def test_a_cut_off_folder_is_refused(tmp_path, name):
    write_prepared(tmp_path, [([5, 2], [6, 7, 2])] * 3, 10)
    file = tmp_path / name
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(SpecDecError, match="cut off"):
        Prepared(tmp_path)


def test_recombined_sources_join_two_sentences_at_a_token_they_share(tmp_path):
    write_prepared(tmp_path, [([4, 9, 5, 2], [4, 2]), ([6, 9, 7, 2], [4, 2])], 10)
    made = {tuple(ids) for ids in recombine(Prepared(tmp_path).source, 200, seed=0)}
    assert made == {(first, 9, last, 2) for first in (4, 6) for last in (5, 7)}
    in_memory = InMemory(iter([[4, 9, 5, 2], [6, 9, 7, 2]]))
    assert list(recombine(in_memory, 20, seed=0)) == list(recombine(Prepared(tmp_path).source, 20, seed=0))


ODD_TEXT = " 10⁶ ﬁne cells  in 25\xa0m² … Ａ "


@pytest.mark.parametrize(("size", "unseen"), [(60, ""), (500, "日本\t😀")])
def test_a_learned_vocabulary_keeps_the_text(tmp_path, size, unseen):
    tokenizer = joint_vocabulary(split_of(tmp_path, [(f"a{ODD_TEXT}{n}", f"b {n}") for n in range(30)]), size)
    assert tokenizer.decode(tokenizer.encode([ODD_TEXT + unseen])[0]) == ODD_TEXT + unseen


def test_a_run_that_began_with_a_normalising_vocabulary_keeps_it(tmp_path, caplog):
    split = split_of(tmp_path, [(f"a{ODD_TEXT}{n}", f"b {n}") for n in range(30)])
    learn_sentencepiece((text for pair in split.pairs() for text in pair), 60, tmp_path / "released.model")
    released = digest([tmp_path / "released.model"])
    assert digest(run_vocabulary(split, 60, released).files) == released
    new = run_vocabulary(split, 60, None)
    assert digest(new.files) != released
    assert run_vocabulary(split, 60, digest(new.files)).files == joint_vocabulary(split, 60).files == new.files

    shutil.rmtree(new.file.parent)  # which leaves the cache as release 1.0.0 did
    assert digest(joint_vocabulary(split, 60).files) == released
    assert "normalises text" in caplog.text
