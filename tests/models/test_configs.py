"""Any config of any text family decodes as in `transformers`. SPECDEC_TRIALS sets how many are drawn."""

import random

import pytest
import torch
import transformers

import specdec
from tests import tiny
from tests.damage import TRIALS

VOCAB = 19
YES_NO = (True, False)
ACTIVATIONS = ("relu", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "silu", "swish")
TOKENS = {"pad_token_id": range(4), "bos_token_id": range(4), "eos_token_id": (1, 2), "tie_word_embeddings": YES_NO}
T5 = {
    **{"d_model": (12, 14), "d_kv": (3, 8), "d_ff": (9, 20), "num_heads": (1, 3), "decoder_start_token_id": range(4)},
    **{"num_layers": (1, 2), "num_decoder_layers": (None, 1), "layer_norm_epsilon": (1e-6, 0.1)},
    **{"relative_attention_num_buckets": (4, 7, 32), "relative_attention_max_distance": (20, 128)},
    "feed_forward_proj": ("relu", "gelu", "gated-gelu", "gated-silu", "gated-relu"),
}
BART = {
    **{"d_model": (12, 18), "max_position_embeddings": (24, 40), "decoder_start_token_id": range(4)},
    **{f"{side}_layers": (1, 2) for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": (1, 2, 3) for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": (9, 20) for side in ("encoder", "decoder")},
    **{"activation_function": ACTIVATIONS, "scale_embedding": YES_NO, "forced_eos_token_id": (None, 2)},
}
OPTIONS = dict.fromkeys(("t5", "mt5"), T5) | dict.fromkeys(("bart", "mbart", "m2m_100", "pegasus"), BART)
OPTIONS["marian"] = BART | {"share_encoder_decoder_embeddings": YES_NO}
OPTIONS["gpt2"] = {
    **{"n_embd": (12, 18), "n_head": (1, 3), "n_layer": (1, 2), "n_inner": (None, 9), "n_positions": (24, 40)},
    **{"activation_function": ACTIVATIONS, "layer_norm_epsilon": (1e-5, 0.1)},
    **{"scale_attn_weights": YES_NO, "reorder_and_upcast_attn": YES_NO},
}
GENERATION = {
    **{"min_new_tokens": (3, 6), "no_repeat_ngram_size": (1, 2), "repetition_penalty": (0.7, 1.6)},
    **{"bad_words_ids": ([[5], [6, 7]],), "suppress_tokens": ([4, 8],), "begin_suppress_tokens": ([*range(9)],)},
    **{"eos_token_id": ([2, 9],), "renormalize_logits": (True,), "remove_invalid_values": (True,)},
}


def random_model(family, chance):
    options = {key: chance.choice(values) for key, values in (TOKENS | OPTIONS[family]).items()}
    if options.get("share_encoder_decoder_embeddings") is False:
        options["decoder_vocab_size"] = chance.choice([VOCAB - 5, VOCAB, VOCAB + 5])
    kind = transformers.AutoModelForCausalLM if family == "gpt2" else transformers.AutoModelForSeq2SeqLM
    model = kind.from_config(transformers.AutoConfig.for_model(family, vocab_size=VOCAB, **options))
    if family in ("t5", "mt5") and not options["tie_word_embeddings"]:  # their configs always tie at first
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    sinusoids = {name: weight.clone() for name, weight in model.named_parameters() if not weight.requires_grad}
    tiny.scramble(model, chance.randrange(1000)).load_state_dict(sinusoids, strict=False)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.copy_(chance.random() * torch.linspace(-1, 1, model.lm_head.out_features))
    choices = GENERATION | ({} if family == "gpt2" else {"forced_bos_token_id": (0, 10), "min_length": (5,)})
    model.generation_config.update(**{key: chance.choice(choices[key]) for key in chance.sample(sorted(choices), 3)})
    return model


@pytest.mark.slow
@pytest.mark.parametrize("family", OPTIONS)
def test_a_random_config_decodes_as_in_transformers(tmp_path, family):
    for seed in range(TRIALS // 10):
        chance = random.Random(f"{family} {seed}")
        model = random_model(family, chance)
        model.save_pretrained(tmp_path / str(seed))
        sources = [[5, *chance.choices(range(VOCAB), k=length), 6] for length in (1, 9)]
        settings = {"max_new_tokens": 7, "num_beams": chance.choice([1, 1, 2])}
        outputs = specdec.load(tmp_path / str(seed)).generate(sources, **settings)
        for source, out in zip(sources, outputs, strict=True):
            theirs = tiny.huggingface_ids(model, source, **settings)[len(source) - 1 if family == "gpt2" else 0 :]
            assert out.token_ids == theirs, f"seed {seed}"
