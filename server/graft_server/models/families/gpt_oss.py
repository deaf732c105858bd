"""gpt-oss."""

from dataclasses import replace
from typing import Any

from graft_server.kernels.interface import ClampedSwiglu
from graft_server.models.families.parts import (
    decoder,
    windows_by_layer_type,
    with_attention_bias,
    with_experts,
)
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import ExpertNames, ModuleNames

NAMES = ModuleNames(default_targets=(), attention_sinks="self_attn.sinks")
EXPERTS = ExpertNames(
    router=("mlp.router",),
    stacked_gate_up=("mlp.experts.gate_up_proj",),
    stacked_down=("mlp.experts.down_proj",),
    transposed=True,
)


def gpt_oss(config: Any) -> ModelSpec:
    spec = with_attention_bias(decoder(config, NAMES, "silu", config.rms_norm_eps), config)
    return replace(
        with_experts(spec, EXPERTS, config, config.num_local_experts, config.intermediate_size),
        sliding_windows=windows_by_layer_type(config),
        expert_bias=True,
        clamped_swiglu=ClampedSwiglu(config.swiglu_alpha, config.swiglu_limit),
    )
