"""fairseq checkpoints: the pair that the authors' code wrote, and tiny ones in every other layout."""

import argparse
import json
import random
import re
import shutil
import subprocess
import sys
import types

import pytest
import tokenizers
import torch
from omegaconf import OmegaConf

import specdec
from specdec import SpecDecError
from specdec.api.pretrained import read_model
from specdec.models.io.folder import write_folder
from specdec.models.io.locating import model_files
from tests import tiny

OPTIONS = {"arch": "bart_base", "encoder_attention_heads": 2, "decoder_attention_heads": 3, "activation_fn": "gelu"}
OPTIONS |= {"no_scale_embedding": True, "source_lang": "en", "target_lang": "de"}
WORDS = [f"w{index}" for index in range(4, tiny.VOCAB)]


@pytest.fixture(scope="module")
def release(shared):
    return shared / "formats" / "fairseq-checkpoints"


@pytest.fixture(scope="module")
def expected(release):
    return [json.loads(line) for line in (release / "expected.jsonl").read_text().splitlines()]


def load_pair(folder):
    return specdec.load(folder / "verifier.pt", drafter=folder / "drafter.pt", device="cpu", drafter_precision="exact")


def fairseq_weights(model):
    weights = dict(model.model.state_dict())
    weights["decoder.output_projection.weight"] = weights.pop("shared.weight")
    return weights | {"encoder.version": torch.tensor([3.0])}


def write_checkpoint(folder, weights=None, words=WORDS, zipped=True, **content):
    weights = weights or fairseq_weights(tiny.huggingface_model("bart"))
    content = content or {"args": argparse.Namespace(**OPTIONS)}
    torch.save({"model": weights, **content}, folder / "model.pt", _use_new_zipfile_serialization=zipped)
    for language in ("en", "de"):
        (folder / f"dict.{language}.txt").write_text("".join(f"{word} 1\n" for word in words))
    return folder / "model.pt"


def assert_decodes_as(file, model):
    sources = tiny.sources(3)
    outputs = specdec.load(file).generate(sources, max_new_tokens=10)
    plain = {"max_new_tokens": 10, "forced_eos_token_id": None}
    assert [out.token_ids for out in outputs] == [tiny.huggingface_ids(model, source, **plain) for source in sources]


def test_greedy_output_is_the_originals(release, expected, kernels):
    outputs = specdec.load(release / "verifier.pt", device="cpu").generate([line["source"] for line in expected])
    assert [out.token_ids for out in outputs] == [[*line["greedy_ids"], 2] for line in expected]
    assert outputs[0].text.startswith("Ein Mann mit einem") and not any("@@" in out.text for out in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("setting", range(3))
def test_every_round_is_the_originals(release, expected, setting):
    decoder, runs = load_pair(release), [line["specdec"][setting] for line in expected]
    settings = {"beta": runs[0]["beta"], "tau": runs[0]["tau"], "block_size": 5}
    outputs = decoder.generate([line["source"] for line in expected], **settings)
    assert [(out.token_ids, out.rounds) for out in outputs] == [([*run["ids"], 2], run["rounds"]) for run in runs]
    rows = tiny.decode(decoder.engine, [line["source_ids"] for line in expected], batch_size=1, **settings)
    for row, run in zip(rows, runs, strict=True):
        drafts = [draft[: draft.index(2) + 1] if 2 in draft else draft for draft in run["drafts"]]
        assert [block for block, _ in row.history] == drafts
        assert [kept + 1 for _, kept in row.history[:-1]] == run["emitted"][:-1]


def test_beam_search_is_the_originals(release, expected):
    outputs = load_pair(release).generate([line["source"] for line in expected], num_beams=5)
    assert [out.token_ids for out in outputs] == [[*line["beam5_ids"], 2] for line in expected]


@pytest.mark.slow
def test_a_pair_becomes_folders_that_decode_alike(release, expected, tmp_path):
    for role in ("verifier", "drafter"):
        checkpoint, tokenizer = read_model(release / f"{role}.pt")
        write_folder(tmp_path / role, checkpoint.network, checkpoint.generation, tokenizer.files, {})
    decoder = specdec.load(tmp_path / "verifier", tmp_path / "drafter", device="cpu", drafter_precision="exact")
    sources = [line["source"] for line in expected[:20]]
    for settings in ({"beta": 5, "tau": 3.0}, {"num_beams": 5}):
        assert decoder.generate(sources, **settings) == load_pair(release).generate(sources, **settings)


def test_with_no_codes_it_takes_segmented_text_and_says_so(release, expected, tmp_path, caplog):
    for name in ("verifier.pt", "dict.en.txt"):
        shutil.copyfile(release / name, tmp_path / name)
    [out] = specdec.load(tmp_path / "verifier.pt").generate([expected[0]["source_bpe"]])
    assert out.token_ids[:-1] == expected[0]["greedy_ids"]
    assert out.text.endswith(" .") and "@@" not in out.text
    assert "already tokenised and segmented" in caplog.text


def test_a_drafter_needs_no_dictionary_of_its_own(release, tmp_path):
    shutil.copyfile(release / "drafter.pt", tmp_path / "drafter.pt")
    [out] = specdec.load(release / "verifier.pt", tmp_path / "drafter.pt").generate(["A man sleeps."], block_size=5)
    assert out.accepted


@pytest.mark.slow
def test_loading_imports_no_framework(release):
    program = f"""import sys, specdec
specdec.load({str(release / "verifier.pt")!r}, {str(release / "drafter.pt")!r}).generate(["A dog."])
print([name for name in ("omegaconf", "hydra", "lightning", "transformers", "wandb") if name in sys.modules])"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"


def test_beam_search_alone_bans_padding_and_an_empty_output(tmp_path):
    weights = fairseq_weights(tiny.huggingface_model("bart"))
    weights["decoder.layers.2.final_layer_norm.bias"] += 30 * weights["decoder.embed_tokens.weight"][1]
    decoder = specdec.load(write_checkpoint(tmp_path, weights))
    assert decoder.generate([[5, 2]], max_new_tokens=4)[0].token_ids == [1] * 4
    [out] = decoder.generate([[5, 2]], max_new_tokens=4, num_beams=3)
    assert 1 not in out.token_ids and out.token_ids[0] != 2 and out.token_ids[-1] == 2


@pytest.mark.parametrize("layout", ["args", "namespace", "groups", "omegaconf"])
def test_options_are_found_in_every_layout(tmp_path, layout):
    flat = {key: value for key, value in OPTIONS.items() if "heads" not in key}
    stacks = {"encoder": {"attention_heads": 2}, "decoder": {"attention_heads": 3}}
    content = {
        "args": {"args": argparse.Namespace(**OPTIONS), "cfg": {"model": OPTIONS | {"activation_fn": "relu"}}},
        "namespace": {"args": None, "cfg": {"model": argparse.Namespace(**OPTIONS)}},
        "groups": {"cfg": {"model": flat | stacks}},
        "omegaconf": {"cfg": OmegaConf.create({"model": flat | stacks, "task": {"data": tmp_path, "lr": [0.1]}})},
    }
    assert_decodes_as(write_checkpoint(tmp_path, **content[layout]), tiny.huggingface_model("bart"))


def test_a_file_from_an_early_release_loads(tmp_path, monkeypatch):
    """Fused attention, numbered norms, 16 bits, fairseq's own meters, and the format before PyTorch 1.6."""
    model = tiny.huggingface_model("bart").half()
    weights = {}
    for name, weight in (modern := fairseq_weights(model)).items():
        if ".q_proj." in name:
            parts = [modern[name.replace("q_proj", f"{part}_proj")] for part in "qkv"]
            weights[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
        elif not re.search("[kv]_proj|output_projection", name):
            if name.startswith("encoder"):
                name = name.replace("self_attn_layer_norm", "layer_norms.0").replace(
                    "final_layer_norm", "layer_norms.1"
                )
            weights[name] = weight
    with monkeypatch.context() as patch:
        meter = type("AverageMeter", (), {"__module__": "fairseq.meters"})
        for module in ("fairseq", "fairseq.meters"):
            patch.setitem(sys.modules, module, types.SimpleNamespace(AverageMeter=meter))
        state = {"meter": meter(), "best": torch.tensor(1.5).numpy()[()]}
        file = write_checkpoint(tmp_path, weights, zipped=False, args=argparse.Namespace(**OPTIONS), extra_state=state)
    assert_decodes_as(file, model.float())


def test_bart_reads_text_through_gpt2s_bpe(tmp_path):
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(["the theme, then thé"] * 3, vocab_size=270, show_progress=False)
    for written, name in zip(bpe.save_model(str(tmp_path)), ("encoder.json", "vocab.bpe"), strict=True):
        shutil.move(written, tmp_path / name)
    ids = bpe.encode("the theme, then thé").ids
    words = [*map(str, dict.fromkeys(reversed(ids))), *(f"madeupword{n:04}" for n in range(40))]
    checkpoint, tokenizer = read_model(write_checkpoint(tmp_path, words=words[: tiny.VOCAB - 5]))  # and <mask>
    write_folder(tmp_path / "ours", checkpoint.network, checkpoint.generation, tokenizer.files, {})
    for reader in (tokenizer, read_model(tmp_path / "ours")[1]):
        [source] = reader.encode(["the theme, then thé"])
        assert source == [0, *(4 + words.index(str(n)) for n in ids), 2]
        assert reader.encode_targets(["the theme, then thé"]) == [source[1:]]
        assert reader.decode([*source, tiny.VOCAB - 1]) == "the theme, then thé"


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_checkpoint_is_refused_and_not_run(tmp_path, zipped):
    file = write_checkpoint(tmp_path, zipped=zipped, args=argparse.Namespace(**OPTIONS), trap=Trap(tmp_path / "ran"))
    with pytest.raises(SpecDecError, match="runs no code"):
        specdec.load(file)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_cut_off_or_garbled_file_is_refused(tmp_path, zipped):
    file = write_checkpoint(tmp_path, zipped=zipped)
    whole, original, chance = file.read_bytes(), read_model(file)[0].network.state_dict(), random.Random(0)
    for length in (0, 1, 3, len(whole) - 1, *(chance.randrange(len(whole)) for _ in range(20))):
        file.write_bytes(whole[:length])
        with pytest.raises(SpecDecError, match=r"model\.pt"):
            read_model(file)
    refused = 0
    for _ in range(60):
        start = chance.randrange(len(whole) if zipped else 8000)  # the old format has no sums to guard its numbers
        file.write_bytes(whole[:start] + chance.randbytes(6) + whole[start + 6 :])
        try:
            weights = read_model(file)[0].network.state_dict()
        except SpecDecError:
            refused += 1
        else:  # the damage fell on padding
            torch.testing.assert_close(weights, original, atol=0, rtol=0)
    assert refused > 40


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"decoder.embed_tokens.weight": torch.ones(9, 24)}, "different embeddings"),
        ({"encoder.layers.0.attn_ln.weight": torch.ones(24)}, "attn_ln"),
        ({"decoder.layers.1.fc2.weight": None}, "lacks 'decoder.layers.1.fc2.weight'"),
        ({"decoder.layers.1.fc2.weight": torch.ones(2, 2)}, "do not fit"),
    ],
)
def test_other_architectures_are_refused(tmp_path, change, message):
    with pytest.raises(SpecDecError, match=message):
        specdec.load(write_checkpoint(tmp_path, fairseq_weights(tiny.huggingface_model("bart")) | change))


def test_a_pytorch_file_of_another_kind_is_refused(tmp_path):
    torch.save([torch.ones(2)], tmp_path / "other.pt")
    with pytest.raises(SpecDecError, match="not a fairseq checkpoint"):
        specdec.load(tmp_path / "other.pt")


def test_the_dictionary_must_be_there_and_fit(tmp_path):
    file = write_checkpoint(tmp_path, words=WORDS[:-3])
    with pytest.raises(SpecDecError, match=r"makes 34 tokens, and model\.pt has 37"):
        specdec.load(file)
    (tmp_path / "dict.de.txt").write_text("other 1\n")
    with pytest.raises(SpecDecError, match="differ"):
        specdec.load(file)
    for dictionary in tmp_path.glob("dict.*"):
        dictionary.unlink()
    with pytest.raises(SpecDecError, match=r"Put dict\.en\.txt and dict\.de\.txt"):
        specdec.load(file)


def test_the_files_name_gives_the_languages_that_its_options_lack(tmp_path):
    file = write_checkpoint(tmp_path, args=argparse.Namespace(**OPTIONS | {"source_lang": None}))
    _, tokenizer = read_model(file.rename(tmp_path / "wmt14.de-en-at-verifier.pt"))
    assert (tokenizer.source, tokenizer.target) == ("de", "en")


def test_a_models_files_include_its_dictionaries(tmp_path):
    assert [file.name for file in model_files(write_checkpoint(tmp_path))] == ["model.pt", "dict.de.txt", "dict.en.txt"]
