"""What several families read from their configs in the same way."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from graft_common.errors import RefusalError
from graft_server.kernels.interface import Activation
from graft_server.spec.mixers import MixerSpec
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import ExpertNames, ModuleNames

# Adapters are trained on the text model alone or inside the multimodal one, which has had two layouts.
MULTIMODAL_ROOTS = ("model.", "model.language_model.", "language_model.model.", "language_model.")
NORMED_HEADS = ModuleNames(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
EXPERTS = ExpertNames(
    router=("mlp.gate",),
    stacked_gate_up=("mlp.experts.gate_up_proj",),
    stacked_down=("mlp.experts.down_proj",),
    gate=("mlp.experts.{expert}.gate_proj",),
    up=("mlp.experts.{expert}.up_proj",),
    down=("mlp.experts.{expert}.down_proj",),
)


def decoder(config: Any, names: ModuleNames, activation: str, norm_epsilon: float) -> ModelSpec:
    return ModelSpec(
        names=names,
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        intermediate_size=getattr(config, "intermediate_size", 0),
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        activation=activation_named(activation),
        norm_epsilon=norm_epsilon,
        tie_word_embeddings=getattr(config, "tie_word_embeddings", False),
    )


def with_attention_bias(spec: ModelSpec, config: Any) -> ModelSpec:
    return replace(spec, qkv_bias=config.attention_bias, output_bias=config.attention_bias)


def with_experts(spec: ModelSpec, names: ExpertNames, config: Any, count: int, size: int) -> ModelSpec:
    return replace(
        spec,
        names=replace(spec.names, experts=names),
        num_experts=count,
        moe_intermediate_size=size,
        num_experts_per_tok=config.num_experts_per_tok,
    )


def with_grouped_routing(spec: ModelSpec, config: Any) -> ModelSpec:
    """DeepSeek-V3's, by sigmoids within a token's best groups of experts."""
    if config.topk_group < config.n_group and (
        spec.num_experts % config.n_group or spec.num_experts < 2 * config.n_group
    ):
        raise RefusalError(
            f"n_group must split the {spec.num_experts} experts into equal groups of two or more."
        )
    return replace(
        spec,
        sigmoid_routing=True,
        n_group=config.n_group,
        topk_group=min(config.topk_group, config.n_group),
        norm_topk_prob=bool(config.norm_topk_prob),
        routed_scaling_factor=config.routed_scaling_factor,
    )


def with_mixers(spec: ModelSpec, config: Any, by_type: Mapping[str, MixerSpec | None]) -> ModelSpec:
    """Full attention has the model's heads, unless it is given."""
    by_type = {"full_attention": spec.mixer(0), **by_type}
    for kind in sorted(set(config.layer_types) - by_type.keys()):
        raise RefusalError(
            f"layer_types has {kind!r}, which is not served here. These are: {', '.join(by_type)}."
        )
    return replace(spec, mixers=tuple(by_type[kind] for kind in config.layer_types))


def ignoring(spec: ModelSpec, pattern: str) -> ModelSpec:
    """Tensors that match have no effect on the text's next token."""
    return replace(spec, names=replace(spec.names, unused=f"{spec.names.unused}|{pattern}"))


def text_of_multimodal(spec: ModelSpec, *towers: str) -> ModelSpec:
    """A checkpoint and an adapter may each have either form."""
    spec = replace(spec, names=replace(spec.names, roots=MULTIMODAL_ROOTS))
    return ignoring(spec, rf"(^|\.)({'|'.join(towers)})\.")


def window_everywhere(config: Any) -> tuple[int | None, ...]:
    return tuple(config.sliding_window for _ in range(config.num_hidden_layers))


def windows_by_layer_type(config: Any) -> tuple[int | None, ...]:
    return tuple(
        config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types
    )


def activation_named(name: str) -> Activation:
    known: dict[str, Activation] = {
        "silu": "silu",
        "swish": "silu",
        "gelu": "gelu",
        "gelu_new": "gelu_tanh",
        "gelu_pytorch_tanh": "gelu_tanh",
        "relu": "relu",
        "relu2": "relu2",
    }
    if name not in known:
        raise RefusalError(f"The activation {name!r} is not served. These are: {', '.join(known)}.")
    return known[name]
