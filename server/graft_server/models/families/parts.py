"""What several families read from their configs in the same way."""

from dataclasses import replace
from typing import Any

from graft_common.errors import RefusalError
from graft_server.kernels.interface import Activation
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import ExpertNames, ModuleNames


def decoder(config: Any, names: ModuleNames, activation: str, norm_epsilon: float) -> ModelSpec:
    return ModelSpec(
        names=names,
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        activation=activation_named(activation),
        norm_epsilon=norm_epsilon,
        tie_word_embeddings=config.tie_word_embeddings,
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
    }
    if name not in known:
        raise RefusalError(f"The activation {name!r} is not served. These are: {', '.join(known)}.")
    return known[name]
