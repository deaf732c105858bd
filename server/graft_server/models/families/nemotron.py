"""Nemotron-H, in which a layer is one part alone: Mamba-2, attention, an MLP or experts."""

from dataclasses import replace
from typing import Any

from graft_server.models.families.parts import (
    activation_named,
    decoder,
    with_experts,
    with_grouped_routing,
    with_mixers,
)
from graft_server.spec.mixers import Mamba2Spec
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import ExpertNames, MlpNames, ModuleNames

NAMES = ModuleNames(
    roots=("model.", "backbone."),
    embedding="embeddings",
    final_norm="norm_f",
    unused=r"^mtp\.",
    default_targets=("q_proj", "k_proj", "v_proj", "o_proj"),
    attention_norm="norm",
    query="mixer.q_proj",
    key="mixer.k_proj",
    value="mixer.v_proj",
    attention_output="mixer.o_proj",
    mlp_norm="norm",
    gate=None,
    up="mixer.up_proj",
    down="mixer.down_proj",
)
EXPERTS = ExpertNames(
    router=("mixer.gate",),
    stacked_gate_up=("mixer.experts.up_proj",),
    stacked_down=("mixer.experts.down_proj",),
    up=("mixer.experts.{expert}.up_proj",),
    down=("mixer.experts.{expert}.down_proj",),
    shared=MlpNames(None, "mixer.shared_experts.up_proj", "mixer.shared_experts.down_proj"),
    choice_bias="mixer.gate.e_score_correction_bias",
)


def nemotron_h(config: Any) -> ModelSpec:
    kinds = config.layer_types
    mamba = Mamba2Spec(
        module="mixer",
        num_heads=config.mamba_num_heads,
        num_groups=config.n_groups,
        key_size=config.ssm_state_size,
        value_size=config.mamba_head_dim,
        conv_kernel=config.conv_kernel,
        conv_activation=activation_named(config.mamba_hidden_act),
        bias=config.use_bias,
        conv_bias=config.use_conv_bias,
        dt_limit=tuple(config.time_step_limit),
    )
    spec = replace(
        decoder(config, NAMES, config.mlp_hidden_act, config.layer_norm_epsilon),
        mlp_bias=config.mlp_bias,
        intermediate_sizes=tuple(config.intermediate_size * (kind == "mlp") for kind in kinds),
        nope_layers=tuple(range(len(kinds))),
    )
    spec = with_mixers(spec, config, {"linear_attention": mamba, "mlp": None, "moe": None})
    if "moe" not in kinds:
        return spec
    latent = ("mixer.fc1_latent_proj", "mixer.fc2_latent_proj") if config.moe_latent_size else None
    experts = replace(EXPERTS, latent=latent)
    spec = with_experts(spec, experts, config, config.n_routed_experts, config.moe_intermediate_size)
    return replace(
        with_grouped_routing(spec, config),
        moe_latent_size=config.moe_latent_size or 0,
        shared_expert_intermediate_size=config.moe_shared_expert_intermediate_size,
        mlp_only_layers=tuple(layer for layer, kind in enumerate(kinds) if kind != "moe"),
    )
