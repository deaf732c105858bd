"""What differs between the families' processors and vision towers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class EncodedImage(NamedTuple):
    # [tokens, 1 + deepstack layers, hidden size]. For cross-attention: [layers, keys and values, KV heads,
    # patches, head size].
    features: Tensor
    # For cross-attention, how many of the patches are the image's own. The rest are of padding tiles.
    own_patches: int = 0


@dataclass(frozen=True)
class VisionFamily:
    processor: str
    # A format over the processor's attributes.
    placeholder: str
    # Matches the names, in transformers' model without its head, of all that `encode` uses.
    modules: str
    # From that model and one image's inputs.
    encode: Callable[[Any, Mapping[str, Tensor]], EncodedImage]


def _embeddings(*levels: Tensor) -> EncodedImage:
    return EncodedImage(torch.stack(levels, dim=1))


def _idefics3(model: Any, inputs: Mapping[str, Tensor]) -> EncodedImage:
    """Tile by tile, whose activations fit in a CPU's cache. One image's tiles have no padding to mask."""
    tiles = inputs["pixel_values"][0].split(1)
    return _embeddings(torch.cat([model.connector(model.vision_model(each)[0])[0] for each in tiles]))


def _llava_next(model: Any, inputs: Mapping[str, Tensor]) -> EncodedImage:
    return _embeddings(
        model.get_image_features(inputs["pixel_values"], inputs["image_sizes"]).pooler_output[0]
    )


def _qwen(model: Any, inputs: Mapping[str, Tensor]) -> EncodedImage:
    output = model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"])
    deepstack = output.get("deepstack_features") or ()
    return _embeddings(output.pooler_output[0], *(level[0] for level in deepstack))


def _gemma3(model: Any, inputs: Mapping[str, Tensor]) -> EncodedImage:
    return _embeddings(model.get_image_features(inputs["pixel_values"]).pooler_output[0])


def _gemma4(model: Any, inputs: Mapping[str, Tensor]) -> EncodedImage:
    """Without its padding, the attention needs no mask."""
    positions = inputs["image_position_ids"]
    own = (positions[0] != -1).all(dim=-1)
    output = model.get_image_features(inputs["pixel_values"][:, own], positions[:, own])
    return _embeddings(output.pooler_output[0])


def _mllama(model: Any, inputs: Mapping[str, Tensor]) -> EncodedImage:
    used_tiles = inputs["aspect_ratio_mask"]
    output = model.vision_model(inputs["pixel_values"], inputs["aspect_ratio_ids"], used_tiles)
    states = model.multi_modal_projector(output.last_hidden_state).flatten(0, -2)
    layers = []
    for layer in model.language_model.layers:
        if attention := getattr(layer, "cross_attn", None):
            keys, values = (
                projection(states).view(len(states), -1, attention.head_dim).transpose(0, 1)
                for projection in (attention.k_proj, attention.v_proj)
            )
            layers.append(torch.stack([attention.k_norm(keys), values]))
    return EncodedImage(torch.stack(layers), int(used_tiles.sum()) * model.vision_model.num_patches)


# SmolVLM's own processor writes the same text for an image, and needs a further package for videos.
IDEFICS3 = VisionFamily("Idefics3Processor", "{image_token}", r"(vision_model|connector)\.", _idefics3)
QWEN_PLACEHOLDER = "<|vision_start|>{image_token}<|vision_end|>"
QWEN3 = VisionFamily("Qwen3VLProcessor", QWEN_PLACEHOLDER, r"visual\.", _qwen)
TOWER_AND_PROJECTOR = r"(vision_tower|multi_modal_projector)\."
VISION_FAMILIES = {
    "idefics3": IDEFICS3,
    "smolvlm": IDEFICS3,
    "llava_next": VisionFamily(
        "LlavaNextProcessor", "{image_token}", f"{TOWER_AND_PROJECTOR}|image_newline", _llava_next
    ),
    "qwen2_5_vl": VisionFamily("Qwen2_5_VLProcessor", QWEN_PLACEHOLDER, r"visual\.", _qwen),
    "qwen3_vl": QWEN3,
    "qwen3_5": QWEN3,
    "qwen3_5_moe": QWEN3,
    "gemma3": VisionFamily("Gemma3Processor", "{image_token}", TOWER_AND_PROJECTOR, _gemma3),
    "gemma4": VisionFamily("Gemma4Processor", "{image_token}", r"(vision_tower|embed_vision)\.", _gemma4),
    "gemma4_unified": VisionFamily("Gemma4UnifiedProcessor", "{image_token}", r"embed_vision\.", _gemma4),
    "mllama": VisionFamily(
        "MllamaProcessor",
        "{image_token}",
        r"(vision_model|multi_modal_projector)\.|"
        r"language_model\.(model\.)?layers\.\d+\.cross_attn\.(k_proj|v_proj|k_norm)\.",
        _mllama,
    ),
}
