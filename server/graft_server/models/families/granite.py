"""Granite 3, and Granite 4 with its Mamba-2 layers."""

import math
from dataclasses import replace
from typing import Any

from graft_server.models.families.llama import llama
from graft_server.models.families.parts import with_experts, with_mixers
from graft_server.spec.mixers import Mamba2Spec
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import ExpertNames, ModuleNames

EXPERTS = ExpertNames(
    router=("block_sparse_moe.router.layer", "block_sparse_moe.router"),
    stacked_gate_up=("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
    stacked_down=("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
)
FOURTH = ModuleNames(
    default_targets=(),
    gate="shared_mlp.input_linear",
    up="shared_mlp.input_linear",
    down="shared_mlp.output_linear",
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
    return with_experts(granite(config), EXPERTS, config, config.num_local_experts, config.intermediate_size)


def granite_moe_hybrid(config: Any) -> ModelSpec:
    spec = replace(
        granite(config),
        names=FOURTH,
        intermediate_size=config.shared_intermediate_size,
        mlp_bias=False,
        nope_layers=()
        if config.position_embedding_type == "rope"
        else tuple(range(config.num_hidden_layers)),
        torchtune_interleaves=False,
    )
    mamba = Mamba2Spec(
        module="mamba",
        num_heads=config.mamba_n_heads,
        num_groups=config.mamba_n_groups,
        key_size=config.mamba_d_state,
        value_size=config.mamba_d_head,
        conv_kernel=config.mamba_d_conv,
        conv_activation=spec.activation,
        bias=config.mamba_proj_bias,
        conv_bias=config.mamba_conv_bias,
        dt_limit=config.time_step_limit or (0, math.inf),
    )
    spec = with_mixers(spec, config, {"linear_attention": mamba})
    if not config.num_local_experts:
        return spec
    spec = replace(spec, shared_expert_intermediate_size=config.shared_intermediate_size)
    experts = replace(EXPERTS, shared=FOURTH.mlp)
    return with_experts(spec, experts, config, config.num_local_experts, config.intermediate_size)
