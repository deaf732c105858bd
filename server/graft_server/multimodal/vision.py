"""A model's whole way from images to features, and the memory that it takes."""

from pathlib import Path

import torch

from graft_common.errors import RefusalError
from graft_common.files import read_object
from graft_common.sizes import MIB
from graft_server.layers.binder import Binder
from graft_server.models.config import ModelConfig
from graft_server.models.transformers_impl.source import parse_config
from graft_server.multimodal.encoder import ImageEncoder
from graft_server.multimodal.encoder_cache import EncoderCache
from graft_server.multimodal.families import VISION_FAMILIES
from graft_server.multimodal.processor import ImageProcessor
from graft_server.multimodal.prompts import PromptExpander
from graft_server.multimodal.tower import VisionTower
from graft_server.spec.model import ModelSpec
from graft_server.weights.checkpoint import Checkpoint
from graft_server.weights.layout import ModelLayout

FLOAT_BYTES = 4
# What the encoder cache has room for: tokens, or for cross-attention patches in 16 bits.
CACHED_TOKENS, CACHED_PATCHES = 16384, 32768
MIN_CACHE_BYTES = 64 * MIB
# The tower's activations are planned as so many of its widest rows: three buffers for 16,384 patches.
ACTIVATION_ROWS = 3 * 16384


def build_tower(folder: Path, config: ModelConfig) -> VisionTower:
    file = folder / "config.json"
    return VisionTower(parse_config(file, read_object(file)), VISION_FAMILIES[config.model_type])


def encoder_cache_bytes(spec: ModelSpec) -> int:
    assert spec.vision
    if layers := len(spec.vision.cross_attention_layers):
        return max(MIN_CACHE_BYTES, CACHED_PATCHES * layers * 2 * spec.num_kv_heads * spec.head_size * 2)
    token_bytes = (1 + spec.vision.deepstack_layers) * spec.hidden_size * FLOAT_BYTES
    return max(MIN_CACHE_BYTES, CACHED_TOKENS * token_bytes)


def working_bytes(spec: ModelSpec, tower: VisionTower) -> int:
    """The encoder cache, as much again that running requests hold, and the tower's activations."""
    return 2 * encoder_cache_bytes(spec) + ACTIVATION_ROWS * tower.widest * FLOAT_BYTES


class Vision:
    """If the model cannot take images, making this is refused with the end of a sentence that says why."""

    def __init__(self, folder: Path, config: ModelConfig, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        spec = config.spec
        assert spec.vision
        self.spec = spec.vision
        if self.spec.mrope_axes and any(
            rope.fixed_until or len(rope.inv_freq) != len(self.spec.mrope_axes) for rope in config.ropes
        ):
            raise RefusalError("its RoPE depends on the prompt's length, or mrope_section does not fit it")
        self._tower = build_tower(folder, config)
        self._tower.require_weights(checkpoint)
        processor = ImageProcessor(folder, VISION_FAMILIES[config.model_type], self.spec.image_token_id)
        self.placeholder = processor.placeholder
        self.working_bytes = working_bytes(spec, self._tower)
        self.prompts = PromptExpander(processor, spec)
        cache = EncoderCache(encoder_cache_bytes(spec))
        self.encoder = ImageEncoder(self.spec, processor, self._tower, cache, dtype)

    def load(self, binder: Binder, layout: ModelLayout) -> None:
        self._tower.load(binder, layout)
