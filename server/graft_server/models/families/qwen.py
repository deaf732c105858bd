"""Qwen 2 and 3, dense and with experts."""

from dataclasses import replace
from typing import Any

from graft_server.models.families.llama import unbiased_llama
from graft_server.models.families.parts import (
    window_everywhere,
    windows_by_layer_type,
    with_attention_bias,
    with_experts,
)
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import ExpertNames, ModuleNames

NORMED_HEADS = ModuleNames(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
EXPERTS = ExpertNames(
    router=("mlp.gate",),
    stacked_gate_up=("mlp.experts.gate_up_proj",),
    stacked_down=("mlp.experts.down_proj",),
    gate=("mlp.experts.{expert}.gate_proj",),
    up=("mlp.experts.{expert}.up_proj",),
    down=("mlp.experts.{expert}.down_proj",),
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
    return _sparse(
        spec, replace(EXPERTS, shared="mlp.shared_expert", shared_gate="mlp.shared_expert_gate"), config
    )


def qwen3_moe(config: Any) -> ModelSpec:
    spec = with_attention_bias(unbiased_llama(config), config)
    return _sparse(
        replace(spec, names=NORMED_HEADS, sliding_windows=window_everywhere(config)), EXPERTS, config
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
