"""Models that take images: which decoder each has, and how images enter it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from graft_common.errors import RefusalError
from graft_server.models.families import gemma, llama, qwen
from graft_server.models.families.parts import NORMED_HEADS, ignoring, text_of_multimodal, with_attention_bias
from graft_server.spec.model import ModelSpec
from graft_server.spec.vision import VisionSpec

# Llama 3.2's embedding has this many rows more than its head, of which the first is an image's.
MLLAMA_INPUT_ONLY_TOKENS = 8


def idefics3(config: Any) -> ModelSpec:
    spec = text_of_multimodal(_plain_decoder(config), "vision_model", "connector")
    names = replace(spec.names, roots=("model.text_model.", "text_model.", "model."))
    return replace(spec, names=names, vision=VisionSpec(config.image_token_id))


def llava_next(config: Any) -> ModelSpec:
    spec = text_of_multimodal(_plain_decoder(config), "vision_tower", "multi_modal_projector")
    return replace(ignoring(spec, "image_newline$"), vision=VisionSpec(config.image_token_id))


def qwen2_5_vl(config: Any) -> ModelSpec:
    sections = config.text_config.rope_parameters.get("mrope_section", [16, 24, 24])
    axes = tuple(index % 3 for index, width in enumerate(sections) for _ in range(width))
    spec = text_of_multimodal(_tied(qwen.qwen2(config.text_config), config), "visual")
    return replace(spec, vision=VisionSpec(config.image_token_id, mrope_axes=axes))


def qwen3_vl(config: Any) -> ModelSpec:
    text = config.text_config
    spec = replace(with_attention_bias(llama.unbiased_llama(text), text), names=NORMED_HEADS)
    vision = VisionSpec(
        config.image_token_id,
        mrope_axes=_interleaved_axes(spec, text.rope_parameters.get("mrope_section", [24, 20, 20])),
        deepstack_layers=min(len(config.vision_config.deepstack_visual_indexes), spec.num_layers),
    )
    return replace(text_of_multimodal(_tied(spec, config), "visual"), vision=vision)


def qwen3_5(config: Any) -> ModelSpec:
    text = config.text_config
    spec = _tied((qwen.qwen3_5_moe if config.model_type.endswith("_moe") else qwen.qwen3_5)(text), config)
    axes = _interleaved_axes(spec, text.rope_parameters.get("mrope_section", [11, 11, 10]))
    return replace(spec, vision=VisionSpec(config.image_token_id, mrope_axes=axes))


def gemma3(config: Any) -> ModelSpec:
    spec = gemma.gemma3(config)
    layers = tuple(range(spec.num_layers))
    return replace(spec, vision=VisionSpec(config.image_token_id, bidirectional_layers=layers))


def gemma4(config: Any) -> ModelSpec:
    """Its layers with full attention stay causal."""
    return _fourth_gemma(gemma.gemma4_text(config.text_config), config, {"sliding_attention"})


def gemma4_unified(config: Any) -> ModelSpec:
    spec = gemma.gemma4_unified_text(config.text_config)
    return _fourth_gemma(spec, config, {"sliding_attention", "full_attention"})


def mllama(config: Any) -> ModelSpec:
    text = config.text_config
    spec = _tied(llama.unbiased_llama(text), config)
    if spec.tie_word_embeddings:
        raise RefusalError("mllama's embedding is larger than its head, so the two cannot be tied.")
    layers = range(spec.num_layers)
    crossing = tuple(layer for layer in layers if layer in text.cross_attention_layers)
    spec = replace(
        text_of_multimodal(spec, "vision_model", "multi_modal_projector"),
        mixers=tuple(None if layer in crossing else spec.mixer(layer) for layer in layers),
        intermediate_sizes=tuple(0 if layer in crossing else spec.intermediate_size for layer in layers),
        input_only_tokens=MLLAMA_INPUT_ONLY_TOKENS,
        vision=VisionSpec(config.image_token_id, cross_attention_layers=crossing),
    )
    return ignoring(spec, rf"layers\.({'|'.join(map(str, crossing))})\.")


def _plain_decoder(config: Any) -> ModelSpec:
    families: dict[str, Callable[[Any], ModelSpec]] = {
        "llama": llama.llama,
        "mistral": llama.mistral,
        "qwen2": qwen.qwen2,
    }
    text = config.text_config
    if text.model_type not in families:
        raise RefusalError(f"{config.model_type} is served with a text_config of type {', '.join(families)}.")
    spec = families[text.model_type](text)
    return replace(spec, tie_word_embeddings=bool(config.tie_word_embeddings))


def _tied(spec: ModelSpec, config: Any) -> ModelSpec:
    """transformers loads such a model whole or as text alone, and ties by either config."""
    is_tied = getattr(config, "tie_word_embeddings", False) or spec.tie_word_embeddings
    return replace(spec, tie_word_embeddings=bool(is_tied))


def _interleaved_axes(spec: ModelSpec, sections: list[int]) -> tuple[int, ...]:
    """The axes take turns, and time has what is left once the others' sections are used up."""
    frequencies = range(int(spec.head_size * spec.partial_rotary_factor) // 2)
    return tuple(index % 3 if index // 3 < sections[index % 3] else 0 for index in frequencies)


def _fourth_gemma(spec: ModelSpec, config: Any, bidirectional_types: set[str]) -> ModelSpec:
    text = config.text_config
    kinds = bidirectional_types if text.use_bidirectional_attention == "vision" else set()
    layers = tuple(layer for layer, kind in enumerate(text.layer_types) if kind in kinds)
    vision = VisionSpec(config.image_token_id, text.pad_token_id, bidirectional_layers=layers)
    return replace(_tied(spec, config), vision=vision if config.vision_config else None)
