"""A model's whole way from images to features."""

from pathlib import Path

import torch

from graft_common.errors import RefusalError
from graft_server.layers.binder import Binder
from graft_server.models.config import ModelConfig
from graft_server.multimodal.encoder import ImageEncoder
from graft_server.multimodal.encoder_cache import EncoderCache
from graft_server.multimodal.families import VISION_FAMILIES
from graft_server.multimodal.footprint import encoder_cache_bytes
from graft_server.multimodal.processor import ImageProcessor
from graft_server.multimodal.prompts import PromptExpander
from graft_server.multimodal.tower import VisionTower
from graft_server.weights.checkpoint import Checkpoint
from graft_server.weights.layout import ModelLayout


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
        self._tower = VisionTower(folder, config.model_type)
        self._tower.require_weights(checkpoint)
        processor = ImageProcessor(folder, VISION_FAMILIES[config.model_type], self.spec.image_token_id)
        self.placeholder = processor.placeholder
        self.prompts = PromptExpander(processor, spec)
        cache = EncoderCache(encoder_cache_bytes(spec))
        self.encoder = ImageEncoder(self.spec, processor, self._tower, cache, dtype)

    def load(self, binder: Binder, layout: ModelLayout) -> None:
        try:
            self._tower.load(binder, layout)
        except RefusalError as refusal:
            raise RefusalError(f"{refusal} To serve text alone, add --max-images 0.") from refusal
