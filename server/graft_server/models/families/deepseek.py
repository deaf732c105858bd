"""DeepSeek-V3, and GLM-4 MoE, which has its experts behind ordinary attention."""

import math
from dataclasses import replace
from typing import Any

from graft_server.models.families.llama import unbiased_llama
from graft_server.models.families.parts import (
    EXPERTS,
    NORMED_HEADS,
    ignoring,
    with_attention_bias,
    with_experts,
    with_grouped_routing,
)
from graft_server.spec.mixers import LatentAttentionSpec
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import MlpNames, ModuleNames


def deepseek_v3(config: Any) -> ModelSpec:
    mixer = LatentAttentionSpec(
        config.num_attention_heads,
        config.q_lora_rank,
        config.kv_lora_rank,
        config.qk_nope_head_dim,
        config.qk_rope_head_dim,
        config.v_head_dim,
    )
    scale = _yarn_scaled((config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5, config.rope_parameters)
    return replace(
        with_attention_bias(_sparse(config, ModuleNames()), config),
        head_size=config.qk_rope_head_dim,
        mixers=(mixer,) * config.num_hidden_layers,
        attention_scales=(scale,) * config.num_hidden_layers,
        rope_interleaved=bool(config.rope_interleave),
    )


def glm4_moe(config: Any) -> ModelSpec:
    return replace(
        _sparse(config, NORMED_HEADS if config.use_qk_norm else ModuleNames()),
        qkv_bias=config.attention_bias,
        partial_rotary_factor=config.rope_parameters.get("partial_rotary_factor", 1),
    )


def _sparse(config: Any, names: ModuleNames) -> ModelSpec:
    layers, inner = config.num_hidden_layers, config.moe_intermediate_size
    shared = MlpNames.under("mlp.shared_experts") if config.n_shared_experts else None
    experts = replace(EXPERTS, shared=shared, choice_bias="mlp.gate.e_score_correction_bias")
    spec = replace(
        unbiased_llama(config),
        names=replace(names, default_targets=()),
        shared_expert_intermediate_size=inner * (config.n_shared_experts or 0),
        mlp_only_layers=tuple(range(min(config.first_k_dense_replace, layers))),
    )
    spec = with_grouped_routing(with_experts(spec, experts, config, config.n_routed_experts, inner), config)
    # The layers for multi-token prediction follow the last, and only draft.
    drafting = "|".join(str(layers + each) for each in range(config.num_mtp_layers))
    return ignoring(spec, rf"\.layers\.({drafting})\.")


def _yarn_scaled(scale: float, rope: dict[str, Any]) -> float:
    """transformers' function for this is missing from the releases that GPU machines often have."""
    if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim"):
        return scale
    mscale: float = 1 + 0.1 * rope["mscale_all_dim"] * math.log(max(1, rope["factor"]))
    return scale * mscale * mscale
