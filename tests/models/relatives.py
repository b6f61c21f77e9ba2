"""Tiny random models of the families that derive from T5 and BART."""

import torch
import transformers

from tests import tiny

_SHAPE = {"d_model": 21, "encoder_layers": 2, "decoder_layers": 1, "max_position_embeddings": 48}
_SHAPE |= {"encoder_attention_heads": 7, "decoder_attention_heads": 3, "encoder_ffn_dim": 19, "decoder_ffn_dim": 41}
_SHAPE |= {"pad_token_id": 1, "decoder_start_token_id": tiny.EOS}
FAMILIES = {
    "mt5": {"d_model": 22, "d_kv": 7, "d_ff": 35, "num_heads": 3, "num_layers": 2, "num_decoder_layers": 1},
    "mbart": _SHAPE | {"scale_embedding": True},
    "m2m_100": _SHAPE,
    "marian": _SHAPE | {"scale_embedding": True, "activation_function": "swish", "forced_eos_token_id": tiny.EOS},
    "pegasus": _SHAPE | {"d_model": 42, "activation_function": "relu", "forced_eos_token_id": tiny.EOS},
}


@torch.no_grad()
def huggingface_model(family, vocab_size=tiny.VOCAB, options=None, **generation):
    options = FAMILIES[family] | (options or {})
    config = transformers.AutoConfig.for_model(family, vocab_size=vocab_size, eos_token_id=tiny.EOS, **options)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    sinusoids = {name: weight.clone() for name, weight in model.named_parameters() if "embed_positions" in name}
    tiny.scramble(model, seed=0)
    if family in ("marian", "pegasus"):
        model.load_state_dict(sinusoids, strict=False)
        model.final_logits_bias.copy_(torch.linspace(0.5, -0.5, model.lm_head.out_features))
    if family == "mt5":
        model.lm_head.weight = torch.nn.Parameter(model.shared.weight.roll(5, 0))
    for name, value in generation.items():
        setattr(model.generation_config, name, value)
    return model
