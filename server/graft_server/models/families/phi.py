"""Phi-1.5 and Phi-2, and the quite different Phi-3 and Phi-4."""

from dataclasses import replace
from typing import Any

from graft_server.models.families.parts import decoder, window_everywhere
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import ModuleNames


def phi(config: Any) -> ModelSpec:
    names = ModuleNames(
        final_norm="final_layernorm",
        default_targets=("q_proj", "v_proj", "fc1", "fc2"),
        attention_output="self_attn.dense",
        mlp_norm=None,
        gate=None,
        up="mlp.fc1",
        down="mlp.fc2",
    )
    if config.qk_layernorm:
        names = replace(names, query_norm="self_attn.q_layernorm", key_norm="self_attn.k_layernorm")
    return replace(
        decoder(config, names, config.hidden_act, config.layer_norm_eps),
        layer_norm=True,
        parallel_mlp=True,
        norm_bias=True,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        head_bias=True,
        partial_rotary_factor=config.rope_parameters["partial_rotary_factor"],
    )


def phi3(config: Any) -> ModelSpec:
    qkv, gate_up = "self_attn.qkv_proj", "mlp.gate_up_proj"
    names = ModuleNames(default_targets=(), query=qkv, key=qkv, value=qkv, gate=gate_up, up=gate_up)
    return replace(
        decoder(config, names, config.hidden_act, config.rms_norm_eps),
        sliding_windows=window_everywhere(config),
        partial_rotary_factor=config.rope_parameters["partial_rotary_factor"],
    )
