"""Each family, as its differences from Llama or BERT. `config` is transformers' own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from graft_server.errors import RefusalError
from graft_server.kernels.interface import Activation
from graft_server.models.spec import ExpertNames, Names, Spec


def llama(config: Any) -> Spec:
    return Spec(
        names=Names(),
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        inner_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        activation=_activation(config.hidden_act),
        norm_epsilon=config.rms_norm_eps,
        attention_bias=getattr(config, "attention_bias", False),
        mlp_bias=getattr(config, "mlp_bias", False),
        tied_head=config.tie_word_embeddings,
    )


def mistral(config: Any) -> Spec:
    windows = (config.sliding_window,) * config.num_hidden_layers
    return replace(llama(config), windows=windows, attention_bias=False, mlp_bias=False)


def ministral(config: Any) -> Spec:
    """What transformers makes of a Mistral whose config has `layer_types`."""
    windows = tuple(
        config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types
    )
    return replace(mistral(config), windows=windows)


def mixtral(config: Any) -> Spec:
    names = ExpertNames(
        router=("block_sparse_moe.gate", "mlp.gate"),
        stacked_gate_up=("mlp.experts.gate_up_proj", "block_sparse_moe.experts.gate_up_proj"),
        stacked_down=("mlp.experts.down_proj", "block_sparse_moe.experts.down_proj"),
        gate=("block_sparse_moe.experts.{expert}.w1",),
        up=("block_sparse_moe.experts.{expert}.w3",),
        down=("block_sparse_moe.experts.{expert}.w2",),
    )
    return _with_experts(mistral(config), names, config)


def granite(config: Any) -> Spec:
    return replace(
        llama(config),
        attention_scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def granite_moe(config: Any) -> Spec:
    names = ExpertNames(
        router=("block_sparse_moe.router.layer", "block_sparse_moe.router"),
        stacked_gate_up=("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
        stacked_down=("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
    )
    return _with_experts(granite(config), names, config)


def bert(config: Any) -> Spec:
    if config.is_decoder or getattr(config, "position_embedding_type", "absolute") != "absolute":
        raise RefusalError("BERT is served only as an encoder with absolute positions.")
    names = _encoder_names(
        "bert.",
        token_type_embedding="embeddings.token_type_embeddings",
        default_targets=("query", "value"),
        layer="encoder.layer.{layer}",
        query="attention.self.query",
        key="attention.self.key",
        value="attention.self.value",
        attention_output="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        up="intermediate.dense",
        down="output.dense",
        mlp_norm="output.LayerNorm",
    )
    spec = _encoder(config, names, config.intermediate_size, config.hidden_act, config.layer_norm_eps)
    return replace(spec, token_types=config.type_vocab_size)


def roberta(config: Any) -> Spec:
    spec, first = bert(config), config.pad_token_id + 1
    names = replace(spec.names, roots=("roberta.", ""))
    return replace(spec, names=names, first_position=first, max_positions=spec.max_positions - first)


def distilbert(config: Any) -> Spec:
    names = _encoder_names(
        "distilbert.",
        default_targets=(),
        layer="transformer.layer.{layer}",
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
    )
    return _encoder(config, names, config.hidden_dim, config.activation, 1e-12)


FAMILIES: dict[str, Callable[[Any], Spec]] = {
    "llama": llama,
    "mistral": mistral,
    "ministral": ministral,
    "mixtral": mixtral,
    "granite": granite,
    "granitemoe": granite_moe,
    "bert": bert,
    "distilbert": distilbert,
    "roberta": roberta,
    "xlm-roberta": roberta,
}


def _with_experts(spec: Spec, names: ExpertNames, config: Any) -> Spec:
    return replace(
        spec,
        names=replace(spec.names, experts=names),
        experts=config.num_local_experts,
        experts_per_token=config.num_experts_per_tok,
    )


def _encoder_names(root: str, **names: Any) -> Names:
    return Names(
        roots=(root, ""),
        head="classifier",
        embedding="embeddings.word_embeddings",
        position_embedding="embeddings.position_embeddings",
        outer_norm="embeddings.LayerNorm",
        # Pre-training's heads, the pooler, and buffers that old versions saved.
        unused=r"^(cls\.|lm_head\.|vocab_)|(^|\.)pooler\.|_ids$",
        gate=None,
        **names,
    )


def _encoder(config: Any, names: Names, inner_size: int, activation: str, norm_epsilon: float) -> Spec:
    classifies = any(name.endswith("ForTokenClassification") for name in config.architectures or ())
    return Spec(
        names=names,
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        inner_size=inner_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_attention_heads,
        head_size=config.hidden_size // config.num_attention_heads,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        activation=_activation(activation),
        norm_epsilon=norm_epsilon,
        task="classify" if classifies else "embed",
        layer_norm=True,
        attention_bias=True,
        mlp_bias=True,
        labels=tuple(label for _, label in sorted(config.id2label.items())) if classifies else (),
    )


def _activation(name: str) -> Activation:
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
