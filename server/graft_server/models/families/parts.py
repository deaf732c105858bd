"""What several families read from their configs in the same way."""

from dataclasses import replace
from typing import Any

from graft_common.errors import RefusalError
from graft_server.kernels.interface import Activation
from graft_server.spec.model import Spec
from graft_server.spec.names import ExpertNames, Names


def decoder(config: Any, names: Names, activation: str, norm_epsilon: float) -> Spec:
    return Spec(
        names=names,
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        inner_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        activation=activation_named(activation),
        norm_epsilon=norm_epsilon,
        tied_head=config.tie_word_embeddings,
    )


def with_attention_bias(spec: Spec, config: Any) -> Spec:
    return replace(spec, qkv_bias=config.attention_bias, output_bias=config.attention_bias)


def with_experts(spec: Spec, names: ExpertNames, config: Any, count: int, size: int) -> Spec:
    return replace(
        spec,
        names=replace(spec.names, experts=names),
        experts=count,
        expert_size=size,
        experts_per_token=config.num_experts_per_tok,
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
