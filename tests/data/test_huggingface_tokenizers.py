"""Tokenizers that load without `transformers` give the ids and the text that it gives."""

import json
import random
import shutil
from pathlib import Path

import pytest
import tokenizers
import transformers
from huggingface_hub import try_to_load_from_cache

from specdec import SpecDecError
from specdec.data.tokenizers import read_tokenizer
from specdec.data.tokenizers.huggingface import AutomaticTokenizer, DirectTokenizer

REAL = ["google-t5/t5-small", "google-t5/t5-base", "google/flan-t5-small", "facebook/bart-large-cnn"]
BITS = [" ", "  ", "\t", "\n", "\r\n", "\xa0", "\u200b", "\u3000", "\ufeff", "\x00", "\x85", "▁", "Ġ", "é", "e\u0301"]
BITS += ["the", "It", "'s", "n't", "'", ".", ",", "?", "12", "ﬁ", "Ａ", "日本", "😀", "👩‍👧", "ß", "…", "{", "<"]
BITS += ["</s>", "<s>", "<pad>", "<unk>", "<mask>", "<extra_id_0>"]


def assert_same_as_transformers(folder):
    ours, theirs, chance = read_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder), random.Random(0)
    texts = ["".join(chance.choices(BITS, k=chance.randrange(9))) for _ in range(2000)] + ["long " * 2000]
    encoded = theirs(texts)["input_ids"]
    assert ours.encode(texts) == encoded
    assert ours.vocabulary() == theirs.get_vocab()
    for ids in encoded + [chance.choices(range(len(theirs) + 28), k=6) for _ in range(500)]:
        text = ours.decode(ids)
        assert text == theirs.decode(ids, skip_special_tokens=True)
        assert text.startswith(ours.settled(ids[: chance.randrange(len(ids))]))
    return ours


def save_tiny(kind, folder, **options):
    if kind == "t5":
        tokens = ["<pad>", "</s>", "<unk>", "▁", "▁the", *"theIsn'.,?é12", *(f"<extra_id_{n}>" for n in range(100))]
        tokenizer = transformers.T5Tokenizer(vocab=[(token, -1.0) for token in tokens], **options)
    else:
        tokens = [
            "<s>",
            "<pad>",
            "</s>",
            "<unk>",
            *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()),
            "th",
            "<mask>",
        ]
        vocab = {token: index for index, token in enumerate(tokens)}
        tokenizer = transformers.BartTokenizer(vocab=vocab, merges=[("t", "h")], **options)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", REAL)
def test_real_tokenizers_match(name):
    file = try_to_load_from_cache(name, "tokenizer.json")
    if not isinstance(file, str):
        pytest.skip(f"{name} is not in the Hugging Face cache")
    assert isinstance(assert_same_as_transformers(Path(file).parent), DirectTokenizer)


@pytest.mark.parametrize("kind", ["t5", "bart"])
@pytest.mark.parametrize("tidy", [False, True])
def test_saved_tokenizers_match(tmp_path, kind, tidy):
    folder = save_tiny(kind, tmp_path, clean_up_tokenization_spaces=tidy)
    assert isinstance(assert_same_as_transformers(folder), DirectTokenizer)


@pytest.mark.parametrize(
    "option", [{"add_prefix_space": True}, {"split_special_tokens": True}, {"extra_special_tokens": ["the"]}]
)
def test_other_options_are_left_to_transformers(tmp_path, option):
    file = save_tiny("bart", tmp_path) / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | option))
    assert isinstance(assert_same_as_transformers(tmp_path), AutomaticTokenizer)


def test_its_files_make_it_again_without_the_models_type(tmp_path):
    folder = save_tiny("bart", tmp_path / "theirs")
    (folder / "tokenizer_config.json").unlink()
    (folder / "config.json").write_text('{"model_type": "bart"}')
    for file in read_tokenizer(folder).files:
        shutil.copy(file, tmp_path)
    assert isinstance(assert_same_as_transformers(tmp_path), DirectTokenizer)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_cut_off_tokenizer_is_refused(tmp_path, name):
    file = save_tiny("t5", tmp_path) / name
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(SpecDecError, match=r"cut off|damaged"):
        read_tokenizer(tmp_path)
