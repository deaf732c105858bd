"""Llama, and the families that differ little from it: Mistral, SmolLM3 and OLMo 3."""

from dataclasses import replace
from typing import Any

from graft_common.errors import RefusalError
from graft_server.models.families.parts import (
    NORMED_HEADS,
    decoder,
    text_of_multimodal,
    window_everywhere,
    windows_by_layer_type,
    with_attention_bias,
    with_experts,
)
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import ExpertNames, ModuleNames


def unbiased_llama(config: Any) -> ModelSpec:
    return decoder(config, ModuleNames(), config.hidden_act, config.rms_norm_eps)


def llama(config: Any) -> ModelSpec:
    spec = with_attention_bias(unbiased_llama(config), config)
    return replace(spec, mlp_bias=getattr(config, "mlp_bias", False), torchtune_interleaves=True)


def mistral(config: Any) -> ModelSpec:
    return replace(
        unbiased_llama(config), sliding_windows=window_everywhere(config), torchtune_interleaves=True
    )


def ministral(config: Any) -> ModelSpec:
    """What transformers makes of a Mistral whose config has `layer_types`."""
    return replace(mistral(config), sliding_windows=windows_by_layer_type(config))


def mixtral(config: Any) -> ModelSpec:
    names = ExpertNames(
        router=("block_sparse_moe.gate", "mlp.gate"),
        stacked_gate_up=("mlp.experts.gate_up_proj", "block_sparse_moe.experts.gate_up_proj"),
        stacked_down=("mlp.experts.down_proj", "block_sparse_moe.experts.down_proj"),
        gate=("block_sparse_moe.experts.{expert}.w1",),
        up=("block_sparse_moe.experts.{expert}.w3",),
        down=("block_sparse_moe.experts.{expert}.w2",),
    )
    return with_experts(mistral(config), names, config, config.num_local_experts, config.intermediate_size)


def smollm3(config: Any) -> ModelSpec:
    # Despite its name, the list has 1 for a layer with RoPE.
    nope_layers = tuple(layer for layer, has_rope in enumerate(config.no_rope_layers) if not has_rope)
    return replace(
        llama(config),
        sliding_windows=windows_by_layer_type(config),
        nope_layers=nope_layers,
        torchtune_interleaves=False,
    )


def ministral3(config: Any) -> ModelSpec:
    rope = config.rope_parameters
    scaling = rope.get("llama_4_scaling_beta"), rope.get("original_max_position_embeddings")
    spec = replace(
        mistral(config), query_scaling=scaling if all(scaling) else None, torchtune_interleaves=False
    )
    return text_of_multimodal(spec, "vision_tower", "multi_modal_projector")


def mistral3(config: Any) -> ModelSpec:
    """The multimodal form of Ministral 3 and of Mistral Small 3."""
    text, families = config.text_config, {"ministral3": ministral3, "mistral": mistral}
    if text.model_type not in families:
        raise RefusalError(f"mistral3 is served with a text_config of type {' or '.join(families)}.")
    spec = replace(families[text.model_type](text), tie_word_embeddings=config.tie_word_embeddings)
    return text_of_multimodal(spec, "vision_tower", "multi_modal_projector")


def olmo3(config: Any) -> ModelSpec:
    names = replace(
        NORMED_HEADS,
        default_targets=(),
        attention_norm=None,
        attention_output_norm="post_attention_layernorm",
        mlp_norm=None,
        mlp_output_norm="post_feedforward_layernorm",
    )
    spec = with_attention_bias(unbiased_llama(config), config)
    return replace(spec, names=names, norm_across_heads=True, sliding_windows=windows_by_layer_type(config))
