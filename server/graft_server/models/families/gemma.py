"""Gemma 1 to 4."""

from dataclasses import replace
from typing import Any

from graft_common.errors import RefusalError
from graft_server.models.families.parts import (
    decoder,
    ignoring,
    text_of_multimodal,
    windows_by_layer_type,
    with_attention_bias,
)
from graft_server.spec.mixers import AttentionSpec
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import ExpertNames, ModuleNames

SANDWICHED = ModuleNames(
    attention_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
)
THIRD = replace(SANDWICHED, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
FOURTH_EXPERTS = ExpertNames(
    router=("router.proj",),
    stacked_gate_up=("experts.gate_up_proj",),
    stacked_down=("experts.down_proj",),
    expert_scale="router.per_expert_scale",
)


def gemma(config: Any) -> ModelSpec:
    # The first checkpoints say "gelu" and mean its tanh form. Not every transformers corrects that.
    activation = "gelu_pytorch_tanh" if config.hidden_act == "gelu" else config.hidden_act
    return _gemma(config, ModuleNames(), activation)


def gemma2(config: Any) -> ModelSpec:
    return replace(
        _gemma(config, SANDWICHED, config.hidden_activation),
        attention_scales=(config.query_pre_attn_scalar**-0.5,) * config.num_hidden_layers,
        sliding_windows=windows_by_layer_type(config),
        attn_logit_softcapping=config.attn_logit_softcapping,
        final_logit_softcapping=config.final_logit_softcapping,
    )


def gemma3_text(config: Any) -> ModelSpec:
    # Its config has a cap for attention, which transformers never applies.
    spec = replace(gemma2(config), names=THIRD, attn_logit_softcapping=None)
    return text_of_multimodal(spec, "vision_tower", "multi_modal_projector")


def gemma3(config: Any) -> ModelSpec:
    """The text model of a multimodal checkpoint, whose logits transformers does not cap."""
    return replace(
        gemma3_text(config.text_config),
        tie_word_embeddings=bool(config.tie_word_embeddings),
        final_logit_softcapping=None,
    )


def gemma4_text(config: Any) -> ModelSpec:
    spec = replace(
        gemma4_unified_text(config),
        per_layer_vocab_size=config.vocab_size_per_layer_input,
        per_layer_input_size=config.hidden_size_per_layer_input or 0,
    )
    if not config.enable_moe_block:
        return spec
    return replace(
        spec,
        names=replace(spec.names, experts=FOURTH_EXPERTS),
        num_experts=config.num_experts,
        num_experts_per_tok=config.top_k_experts,
        moe_intermediate_size=config.moe_intermediate_size,
        mlp_beside_experts=True,
    )


def gemma4_unified_text(config: Any) -> ModelSpec:
    """Gemma 4 with neither per-layer embeddings nor experts."""
    if config.use_bidirectional_attention == "all":
        raise RefusalError(
            "Gemma is served with causal attention only, and this one has use_bidirectional_attention."
        )
    layers, mixers = range(config.num_hidden_layers), _fourth_attentions(config)
    # The config itself does not tell what differs between its layers.
    spec = decoder(
        config.per_layer_config[0],
        replace(THIRD, layer_scalar="layer_scalar"),
        config.hidden_activation,
        config.rms_norm_eps,
    )
    sharing = [layer for layer in layers if mixers[layer].kv_layer is not None]
    spec = replace(
        with_attention_bias(spec, config),
        mixers=mixers,
        value_norm=True,
        attention_scales=(1,) * len(layers),
        sliding_windows=windows_by_layer_type(config),
        intermediate_sizes=tuple(
            config.intermediate_size * (2 if config.use_double_wide_mlp and layer in sharing else 1)
            for layer in layers
        ),
        embedding_scale=config.hidden_size**0.5,
        final_logit_softcapping=config.final_logit_softcapping,
    )
    if sharing:
        spec = ignoring(spec, rf"layers\.({'|'.join(map(str, sharing))})\.self_attn\.[kv]_(proj|norm)\.")
    return text_of_multimodal(
        spec, "vision_tower", "audio_tower", "vision_embedder", "embed_vision", "embed_audio"
    )


def _fourth_attentions(config: Any) -> tuple[AttentionSpec, ...]:
    """The last layers read the cache of the last one of their type that has its own."""
    unshared = config.num_hidden_layers - config.num_kv_shared_layers
    last_of_type = {kind: layer for layer, kind in enumerate(config.layer_types[:unshared])}
    if last_of_type.keys() != set(config.layer_types):
        raise RefusalError(
            "num_kv_shared_layers leaves some layers with no keys to read. Serve the main model."
        )
    return tuple(
        AttentionSpec(
            config.num_attention_heads,
            config.per_layer_config[layer].num_key_value_heads,
            config.per_layer_config[layer].head_dim,
            kv_layer=None if layer < unshared else last_of_type[kind],
            key_is_value=config.attention_k_eq_v and kind != "sliding_attention",
        )
        for layer, kind in enumerate(config.layer_types)
    )


def _gemma(config: Any, names: ModuleNames, activation: str) -> ModelSpec:
    if config.use_bidirectional_attention:
        raise RefusalError(
            "Gemma is served with causal attention only, and this one has use_bidirectional_attention."
        )
    spec = with_attention_bias(decoder(config, names, activation, config.rms_norm_eps), config)
    return replace(spec, norm_offset=1, embedding_scale=config.hidden_size**0.5)
