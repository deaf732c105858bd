"""BERT and its kin."""

from dataclasses import replace
from typing import Any

from graft_common.errors import RefusalError
from graft_server.models.families.parts import activation_named
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import ModuleNames


def bert(config: Any) -> ModelSpec:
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
    return replace(spec, type_vocab_size=config.type_vocab_size)


def roberta(config: Any) -> ModelSpec:
    spec, first = bert(config), config.pad_token_id + 1
    names = replace(spec.names, roots=("roberta.", ""))
    return replace(spec, names=names, first_position=first, max_positions=spec.max_positions - first)


def distilbert(config: Any) -> ModelSpec:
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


def _encoder_names(root: str, **names: Any) -> ModuleNames:
    return ModuleNames(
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


def _encoder(
    config: Any, names: ModuleNames, intermediate_size: int, activation: str, norm_epsilon: float
) -> ModelSpec:
    classifies = any(name.endswith("ForTokenClassification") for name in config.architectures or ())
    return ModelSpec(
        names=names,
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        intermediate_size=intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_attention_heads,
        head_size=config.hidden_size // config.num_attention_heads,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        activation=activation_named(activation),
        norm_epsilon=norm_epsilon,
        task="token_classify" if classifies else "embed",
        layer_norm=True,
        norm_bias=True,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        labels=tuple(label for _, label in sorted(config.id2label.items())) if classifies else (),
    )
