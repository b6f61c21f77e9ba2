"""BART, and the layout of weights that its relatives and fairseq share with it."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from specdec.models.architecture import Architecture
from specdec.models.families.weights import Renamer, activation


def convert(config: dict[str, Any], weights: dict[str, Tensor], **changes: Any) -> tuple[Architecture, Renamer]:
    """`changes` are the fields of the architecture in which a relative differs."""
    take = Renamer(weights)
    reads_bias = config["model_type"] not in ("m2m_100", "whisper")  # `transformers` gives these two none
    if reads_bias and "final_logits_bias" in weights and weights["final_logits_bias"].any():
        take.tensor("output.bias", "final_logits_bias")
        take.ours["output.bias"] = take.ours["output.bias"].flatten()
    architecture = Architecture(
        vocab_size=config["vocab_size"],
        width=config["d_model"],
        heads=config["encoder_attention_heads"],
        decoder_heads=config["decoder_attention_heads"],
        feed_forward=config["encoder_ffn_dim"],
        decoder_feed_forward=config["decoder_ffn_dim"],
        encoder_layers=config["encoder_layers"],
        decoder_layers=config["decoder_layers"],
        activation=activation(config.get("activation_function", "gelu")),
        positions="learned",
        max_positions=config["max_position_embeddings"],
        scale_embedding=config.get("scale_embedding", False),
        embedding_norm=True,
        output_bias="output.bias" in take.ours,
        **take.embeddings(),
    )
    architecture = replace(architecture, **changes)
    take_stacks(take, architecture)
    return architecture, take


def take_stacks(take: Renamer, architecture: Architecture) -> None:
    """All but the embedding and the output layer."""
    memory = []
    for side, depth in (("encoder", architecture.encoder_layers), ("decoder", architecture.decoder_layers)):
        if architecture.positions == "learned":
            take.tensor(f"{side}_input.positions.weight", f"{side}.embed_positions.weight")
        if architecture.embedding_norm:
            take.module(f"{side}_input.norm", f"{side}.layernorm_embedding")
        if architecture.pre_norm:
            take.module(f"{side}.norm", f"{side}.layer_norm")
        for layer in (f"{side}.layers.{index}" for index in range(depth)):
            take.module(f"{layer}.attention.norm", f"{layer}.self_attn_layer_norm")
            take.module(f"{layer}.attention.input", *(f"{layer}.self_attn.{part}_proj" for part in "qkv"))
            take.module(f"{layer}.attention.output", f"{layer}.self_attn.out_proj")
            if side == "decoder":
                take.module(f"{layer}.cross_attention.norm", f"{layer}.encoder_attn_layer_norm")
                take.module(f"{layer}.cross_attention.input", f"{layer}.encoder_attn.q_proj")
                take.module(f"{layer}.cross_attention.output", f"{layer}.encoder_attn.out_proj")
                memory += [f"{layer}.encoder_attn.{part}_proj" for part in "kv"]
            take.module(f"{layer}.feed_forward.norm", f"{layer}.final_layer_norm")
            take.module(f"{layer}.feed_forward.input", f"{layer}.fc1")
            take.module(f"{layer}.feed_forward.output", f"{layer}.fc2")
    take.module("memory", *memory)
