"""Command-R."""

from dataclasses import replace
from typing import Any

from graft_server.models.families.parts import decoder, with_attention_bias
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import ModuleNames


def cohere(config: Any) -> ModelSpec:
    names = ModuleNames(default_targets=(), mlp_norm=None)
    if config.use_qk_norm:
        names = replace(names, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
    return replace(
        with_attention_bias(decoder(config, names, config.hidden_act, config.layer_norm_eps), config),
        layer_norm=True,
        parallel_mlp=True,
        norm_per_head=True,
        rope_interleaved=True,
        logit_scale=config.logit_scale,
    )
