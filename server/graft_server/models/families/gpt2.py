"""GPT-2."""

from typing import Any

from graft_server.models.families.parts import activation_named
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import ModuleNames

NAMES = ModuleNames(
    roots=("transformer.", ""),
    embedding="wte",
    position_embedding="wpe",
    final_norm="ln_f",
    # The causal mask, which old versions saved.
    unused=r"\.attn\.(masked_)?bias$",
    default_targets=("c_attn",),
    transposed=True,
    layer="h.{layer}",
    attention_norm="ln_1",
    query="attn.c_attn",
    key="attn.c_attn",
    value="attn.c_attn",
    attention_output="attn.c_proj",
    mlp_norm="ln_2",
    gate=None,
    up="mlp.c_fc",
    down="mlp.c_proj",
)


def gpt2(config: Any) -> ModelSpec:
    head_size = config.n_embd // config.n_head
    scale = head_size**-0.5 if config.scale_attn_weights else 1
    shrinks = config.scale_attn_by_inverse_layer_idx
    return ModelSpec(
        names=NAMES,
        num_layers=config.n_layer,
        hidden_size=config.n_embd,
        intermediate_size=config.n_inner or 4 * config.n_embd,
        num_heads=config.n_head,
        num_kv_heads=config.n_head,
        head_size=head_size,
        vocab_size=config.vocab_size,
        max_positions=config.n_positions,
        activation=activation_named(config.activation_function),
        norm_epsilon=config.layer_norm_epsilon,
        layer_norm=True,
        norm_bias=True,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        attention_scales=tuple(scale / (layer + 1 if shrinks else 1) for layer in range(config.n_layer)),
        tie_word_embeddings=config.tie_word_embeddings,
    )
