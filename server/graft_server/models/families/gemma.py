"""Gemma 1 to 3."""

from dataclasses import replace
from typing import Any

from graft_common.errors import RefusalError
from graft_server.models.families.parts import decoder, windows_by_layer_type, with_attention_bias
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import ModuleNames

SANDWICHED = ModuleNames(
    attention_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
)
# Adapters are trained on the text model alone or inside the multimodal one, which has had two layouts.
THIRD = replace(
    SANDWICHED,
    roots=("model.", "model.language_model.", "language_model.model.", "language_model."),
    unused=r"(^|\.)(vision_tower|multi_modal_projector)\.|rotary_emb\.inv_freq$",
    query_norm="self_attn.q_norm",
    key_norm="self_attn.k_norm",
)


def gemma(config: Any) -> ModelSpec:
    return _gemma(config, ModuleNames(), config.hidden_act)


def gemma2(config: Any) -> ModelSpec:
    return replace(
        _gemma(config, SANDWICHED, config.hidden_activation),
        attention_scales=(config.query_pre_attn_scalar**-0.5,) * config.num_hidden_layers,
        sliding_windows=windows_by_layer_type(config),
        attn_logit_softcapping=config.attn_logit_softcapping,
        final_logit_softcapping=config.final_logit_softcapping,
    )


def gemma3_text(config: Any) -> ModelSpec:
    # Its config has a cap for attention, which transformers never applies.
    return replace(gemma2(config), names=THIRD, attn_logit_softcapping=None)


def gemma3(config: Any) -> ModelSpec:
    """The text model of a multimodal checkpoint, whose logits transformers does not cap."""
    return replace(
        gemma3_text(config.text_config),
        tie_word_embeddings=bool(config.tie_word_embeddings),
        final_logit_softcapping=None,
    )


def _gemma(config: Any, names: ModuleNames, activation: str) -> ModelSpec:
    if config.use_bidirectional_attention:
        raise RefusalError(
            "Gemma is served with causal attention only, and this one has use_bidirectional_attention."
        )
    spec = with_attention_bias(decoder(config, names, activation, config.rms_norm_eps), config)
    return replace(spec, norm_offset=1, embedding_scale=config.hidden_size**0.5)
