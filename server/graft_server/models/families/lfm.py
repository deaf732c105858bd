"""LFM2, dense and with experts."""

import math
from dataclasses import replace
from typing import Any

from graft_server.models.families.parts import decoder, with_experts, with_mixers
from graft_server.spec.mixers import ShortConvSpec
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import ExpertNames, ModuleNames

NAMES = ModuleNames(
    final_norm="embedding_norm",
    default_targets=(),
    attention_norm="operator_norm",
    query_norm="self_attn.q_layernorm",
    key_norm="self_attn.k_layernorm",
    attention_output="self_attn.out_proj",
    mlp_norm="ffn_norm",
    gate="feed_forward.w1",
    up="feed_forward.w3",
    down="feed_forward.w2",
)
EXPERTS = ExpertNames(
    router=("feed_forward.gate",),
    stacked_gate_up=("feed_forward.experts.gate_up_proj",),
    stacked_down=("feed_forward.experts.down_proj",),
    gate=("feed_forward.experts.{expert}.w1",),
    up=("feed_forward.experts.{expert}.w3",),
    down=("feed_forward.experts.{expert}.w2",),
)


def lfm2(config: Any) -> ModelSpec:
    inner = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        inner = 2 * inner // 3
        if (factor := config.block_ffn_dim_multiplier) is not None:
            inner = math.ceil(int(factor * inner) / config.block_multiple_of) * config.block_multiple_of
    return replace(_hybrid(config), intermediate_size=inner)


def lfm2_moe(config: Any) -> ModelSpec:
    names = replace(EXPERTS, choice_bias="feed_forward.expert_bias" if config.use_expert_bias else None)
    return replace(
        with_experts(_hybrid(config), names, config, config.num_experts, config.moe_intermediate_size),
        sigmoid_routing=True,
        norm_topk_prob=config.norm_topk_prob,
        routed_scaling_factor=config.routed_scaling_factor,
        mlp_only_layers=tuple(range(config.num_dense_layers)),
    )


def _hybrid(config: Any) -> ModelSpec:
    conv = ShortConvSpec("conv", config.hidden_size, config.conv_L_cache, config.conv_bias)
    return with_mixers(decoder(config, NAMES, "silu", config.norm_eps), config, {"conv": conv})
