"""Adapters, merged at load, against `peft` running them unmerged."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import specdec
from specdec import SpecDecError
from specdec.api.pretrained import read_model
from specdec.models.io.locating import model_files
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SOURCE, TARGET = torch.tensor([[5, 9, 30, 2]]), torch.tensor([[2, 7, 8, 31]])


def adapter(folder, family="t5", added_tokens=0, **options):
    if family == "gpt2":
        config = transformers.GPT2Config(vocab_size=tiny.VOCAB, n_embd=12, n_head=2, n_layer=2, eos_token_id=2)
        model = tiny.scramble(transformers.GPT2LMHeadModel(config), 0)
        model.generation_config.bos_token_id = 2
    else:
        model = tiny.huggingface_model(family)
    model.save_pretrained(folder / "base")
    model = type(model).from_pretrained(folder / "base")
    if added_tokens:
        model.resize_token_embeddings(tiny.VOCAB + added_tokens, mean_resizing=False)
    torch.manual_seed(0)
    tuned = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | options))
    with torch.no_grad():
        for weight in tuned.parameters():
            weight += weight.requires_grad * 0.1 * torch.randn_like(weight)
    tuned.save_pretrained(folder / "adapter")
    return tuned.eval()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("t5", {}),
        (
            "t5",
            {"use_rslora": True, "rank_pattern": {"q": 2}, "alpha_pattern": {r"block\.1.*\.v": 9, "^encoder.*q": 1}},
        ),
        ("t5", {"target_modules": ["o", "embed_tokens", "lm_head"]}),
        ("t5", {"target_modules": ["q", "shared"], "use_dora": True}),
        ("t5", {"modules_to_save": ["lm_head", "final_layer_norm"]}),
        ("t5", {"target_modules": ["q"], "layers_to_transform": 0}),
        ("t5", {"added_tokens": 3}),
        ("t5", {"added_tokens": 3, "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("flan", {"target_modules": "all-linear", "use_dora": True}),
        ("bart", {"bias": "all", "target_modules": ["q_proj", "fc1"], "layers_to_transform": [1]}),
        ("bart", {"alpha_pattern": {r"^model\.decoder.*": 11}, "target_modules": ".*decoder.*(v_proj|fc2)"}),
        ("bart-scaled", {"target_modules": ["embed_tokens", "k_proj"]}),
        ("bart", {"added_tokens": 2}),
        ("t5", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "wte"], "fan_in_fan_out": True}),
        ("gpt2", {"target_modules": ["c_proj", "wpe"], "use_dora": True, "modules_to_save": ["wte"]}),
    ],
)
@torch.no_grad()
def test_an_adapter_gives_the_logits_of_peft(tmp_path, family, options):
    tuned = adapter(tmp_path, family, **options)
    network = read_model(tmp_path / "adapter").checkpoint.network
    memory = None if family == "gpt2" else network.encode(SOURCE, [4])
    theirs = tuned(TARGET) if family == "gpt2" else tuned(SOURCE, decoder_input_ids=TARGET)
    torch.testing.assert_close(network.logits(network.decode(TARGET, memory)), theirs.logits, atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    expected = tiny.huggingface_ids(adapter(folder).base_model.model, [5, 9, 2], max_new_tokens=6)
    transformers.ByT5Tokenizer().save_pretrained(folder / "base")
    assert specdec.load(folder / "adapter").generate([[5, 9, 2]], max_new_tokens=6)[0].token_ids == expected
    return folder / "adapter"


def test_an_adapter_is_made_of_its_bases_files_too(intact):
    assert read_model(intact).tokenizer.encode(["a"]) == [[100, 1]]
    names = {str(file.relative_to(intact.parent)) for file in model_files(intact)}
    assert names >= {"base/model.safetensors", "adapter/adapter_model.safetensors", "adapter/adapter_config.json"}


@pytest.mark.parametrize(
    "option",
    [
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 1]]},
        {"an_option_of_a_later_peft": True},
        {"base_model_name_or_path": "/no/such/model"},
        {"base_model_name_or_path": None},
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(intact, tmp_path, option):
    file = shutil.copytree(intact, tmp_path / "copy") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | option))
    with pytest.raises(SpecDecError, match=next(iter(option))):
        specdec.load(file.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: {}, "lacks 'lora_A"),
        (lambda saved: {name: w for name, w in saved.items() if "lora_B" not in name}, "lacks 'lora_B'"),
        (lambda saved: {name: w for name, w in saved.items() if "encoder.block.1" not in name}, "encoder.block.1"),
        (lambda saved: {name.replace("block.1", "block.7"): w for name, w in saved.items()}, "block.7"),
        (lambda saved: {name: w * torch.nan for name, w in saved.items()}, "NaN"),
        (lambda saved: saved | {"base_model.model.gate.weight": torch.ones(1)}, "gate.weight"),
    ],
)
def test_an_adapter_that_is_not_whole_or_not_its_bases_is_refused(intact, tmp_path, change, message):
    file = shutil.copytree(intact, tmp_path / "copy") / "adapter_model.safetensors"
    save_file(change(load_file(intact / file.name)), file)
    with pytest.raises(SpecDecError, match=message):
        specdec.load(file.parent)
