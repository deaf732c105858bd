"""BERT and its kin."""

from dataclasses import replace
from typing import Any

from graft_common.errors import RefusalError
from graft_server.models.families.parts import activation_named, windows_by_layer_type
from graft_server.spec.classifiers import ClassifierSpec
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
    classifier = ClassifierSpec("cls", dense=tuple(names.in_body("pooler.dense")))
    return replace(spec, type_vocab_size=config.type_vocab_size, sequence_classifier=classifier)


def roberta(config: Any) -> ModelSpec:
    spec, first = bert(config), config.pad_token_id + 1
    names = replace(spec.names, roots=("roberta.", ""))
    return replace(
        spec,
        names=names,
        first_position=first,
        max_positions=spec.max_positions - first,
        sequence_classifier=ClassifierSpec("cls", ("classifier.out_proj",), dense=("classifier.dense",)),
    )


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
    spec = _encoder(config, names, config.hidden_dim, config.activation, 1e-12)
    return replace(
        spec, sequence_classifier=ClassifierSpec("cls", dense=("pre_classifier",), activation="relu")
    )


def modernbert(config: Any) -> ModelSpec:
    names = ModuleNames(
        roots=("model.", ""),
        embedding="embeddings.tok_embeddings",
        embedding_norm="embeddings.norm",
        final_norm="final_norm",
        # A classifier reads `head` too, which pre-training left.
        unused=r"^(head|decoder)\.",
        default_targets=(),
        attention_norm="attn_norm",
        query="attn.Wqkv",
        key="attn.Wqkv",
        value="attn.Wqkv",
        attention_output="attn.Wo",
        mlp_norm="mlp_norm",
        gate="mlp.Wi",
        up="mlp.Wi",
        down="mlp.Wo",
    )
    classifier = ClassifierSpec(
        config.classifier_pooling,
        dense=("head.dense",),
        dense_bias=config.classifier_bias,
        activation=activation_named(config.classifier_activation),
        norm=("head.norm",),
        norm_bias=config.norm_bias,
    )
    return replace(
        _encoder(config, names, config.intermediate_size, config.hidden_activation, config.norm_eps),
        post_norm=False,
        unnormed_layers=(0,),
        norm_bias=config.norm_bias,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        # The config's window leaves out the token itself.
        sliding_windows=tuple(None if each is None else each + 1 for each in windows_by_layer_type(config)),
        sequence_classifier=classifier,
        token_classifier=replace(classifier, pooling=None),
    )


def _encoder_names(root: str, **names: Any) -> ModuleNames:
    return ModuleNames(
        roots=(root, ""),
        embedding="embeddings.word_embeddings",
        position_embedding="embeddings.position_embeddings",
        embedding_norm="embeddings.LayerNorm",
        # Pre-training's heads, the pooler unless a classifier reads it, and buffers that old versions saved.
        unused=r"^(cls\.|lm_head\.|vocab_)|(^|\.)pooler\.|_ids$",
        gate=None,
        **names,
    )


def _encoder(
    config: Any, names: ModuleNames, intermediate_size: int, activation: str, norm_epsilon: float
) -> ModelSpec:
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
        task="embed",
        is_encoder=True,
        token_classifier=ClassifierSpec(None),
        post_norm=True,
        layer_norm=True,
        norm_bias=True,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
    )
