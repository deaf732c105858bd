"""Llama, and the families that differ little from it: Mistral, SmolLM3 and Granite."""

from dataclasses import replace
from typing import Any

from graft_server.models.families.parts import (
    decoder,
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


def granite(config: Any) -> ModelSpec:
    return replace(
        llama(config),
        attention_scales=(config.attention_multiplier,) * config.num_hidden_layers,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def granite_moe(config: Any) -> ModelSpec:
    names = ExpertNames(
        router=("block_sparse_moe.router.layer", "block_sparse_moe.router"),
        stacked_gate_up=("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
        stacked_down=("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
    )
    return with_experts(granite(config), names, config, config.num_local_experts, config.intermediate_size)
