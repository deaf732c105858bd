"""Qwen 2 to 3.5, dense and with experts."""

from dataclasses import replace
from typing import Any

from graft_server.models.families.llama import unbiased_llama
from graft_server.models.families.parts import (
    EXPERTS,
    NORMED_HEADS,
    activation_named,
    ignoring,
    text_of_multimodal,
    window_everywhere,
    windows_by_layer_type,
    with_attention_bias,
    with_experts,
    with_mixers,
)
from graft_server.spec.mixers import AttentionSpec, GatedDeltaNetSpec
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import ExpertNames, MlpNames

SHARED_EXPERTS = replace(
    EXPERTS, shared=MlpNames.under("mlp.shared_expert"), shared_gate="mlp.shared_expert_gate"
)


def qwen2(config: Any) -> ModelSpec:
    return replace(unbiased_llama(config), qkv_bias=True, sliding_windows=windows_by_layer_type(config))


def qwen3(config: Any) -> ModelSpec:
    spec = with_attention_bias(unbiased_llama(config), config)
    return replace(spec, names=NORMED_HEADS, sliding_windows=windows_by_layer_type(config))


def qwen2_moe(config: Any) -> ModelSpec:
    spec = replace(
        qwen2(config),
        qkv_bias=config.qkv_bias,
        shared_expert_intermediate_size=config.shared_expert_intermediate_size,
    )
    return _sparse(spec, SHARED_EXPERTS, config)


def qwen3_moe(config: Any) -> ModelSpec:
    spec = with_attention_bias(unbiased_llama(config), config)
    return _sparse(
        replace(spec, names=NORMED_HEADS, sliding_windows=window_everywhere(config)), EXPERTS, config
    )


def qwen3_next(config: Any) -> ModelSpec:
    spec = _hybrid(config, interleaved=True)
    spec = replace(spec, shared_expert_intermediate_size=config.shared_expert_intermediate_size)
    return _sparse(spec, SHARED_EXPERTS, config)


def qwen3_5(config: Any) -> ModelSpec:
    """For text, the three axes of its M-RoPE are one."""
    return text_of_multimodal(_hybrid(config, interleaved=False), "visual")


def qwen3_5_moe(config: Any) -> ModelSpec:
    spec = replace(qwen3_5(config), shared_expert_intermediate_size=config.shared_expert_intermediate_size)
    return with_experts(spec, SHARED_EXPERTS, config, config.num_experts, config.moe_intermediate_size)


def _hybrid(config: Any, interleaved: bool) -> ModelSpec:
    spec = replace(
        with_attention_bias(unbiased_llama(config), config),
        names=replace(NORMED_HEADS, default_targets=()),
        norm_offset=1,
        partial_rotary_factor=config.rope_parameters.get("partial_rotary_factor", 1),
    )
    linear = GatedDeltaNetSpec(
        module="linear_attn",
        num_heads=config.linear_num_value_heads,
        num_groups=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        conv_kernel=config.linear_conv_kernel_dim,
        conv_activation=activation_named(config.hidden_act),
        interleaved=interleaved,
    )
    full = AttentionSpec(spec.num_heads, spec.num_kv_heads, spec.head_size, output_gate=True)
    # The layer for multi-token prediction only drafts.
    return ignoring(
        with_mixers(spec, config, {"linear_attention": linear, "full_attention": full}), r"^mtp\."
    )


def _sparse(spec: ModelSpec, names: ExpertNames, config: Any) -> ModelSpec:
    mlp_only_layers = tuple(
        layer
        for layer in range(spec.num_layers)
        if layer in config.mlp_only_layers
        or (layer + 1) % config.decoder_sparse_step
        or not config.num_experts
    )
    spec = with_experts(spec, names, config, config.num_experts, config.moe_intermediate_size)
    return replace(spec, mlp_only_layers=mlp_only_layers, norm_topk_prob=config.norm_topk_prob)
