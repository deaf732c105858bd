"""The memory that images take, which the launcher plans with."""

from dataclasses import dataclass
from pathlib import Path

from graft_common.errors import RefusalError
from graft_server.models.config import ModelConfig
from graft_server.multimodal.tower import VisionTower
from graft_server.spec.model import ModelSpec

FLOAT_BYTES = 4
MAX_IMAGE_TOKENS = 16384
# The encoder cache has room for the longest image, or for cross-attention for these patches in 16 bits.
CACHED_PATCHES = 32768
MIN_CACHE_BYTES = 64 * 2**20
# A patch's activations are planned as so many of the tower's widest rows.
ROWS_PER_PATCH = 3
# Most families resize an image to fewer patches, which leaves room for its pixels and masks.
PLANNED_PATCHES = 16384
# Qwen's models keep an image's size.
QWEN_PATCHES_PER_TOKEN = 4


@dataclass(frozen=True)
class VisionFootprint:
    """The protocol documents the fields."""

    parameters: int
    fixed_bytes: int
    bytes_per_token: int = 0
    max_tokens: int = 0


def encoder_cache_bytes(spec: ModelSpec) -> int:
    assert spec.vision
    if layers := len(spec.vision.cross_attention_layers):
        return max(MIN_CACHE_BYTES, CACHED_PATCHES * layers * 2 * spec.num_kv_heads * spec.head_size * 2)
    token_bytes = (1 + spec.vision.deepstack_layers) * spec.hidden_size * FLOAT_BYTES
    return max(MIN_CACHE_BYTES, MAX_IMAGE_TOKENS * token_bytes)


def vision_footprint(folder: Path, config: ModelConfig) -> VisionFootprint | None:
    """None if the model will serve text only."""
    if not config.spec.vision:
        return None
    try:
        tower = VisionTower(folder, config.model_type)
    except RefusalError:
        return None
    # Running requests may hold as much again as the cache.
    encoded_bytes = 2 * encoder_cache_bytes(config.spec)
    patch_bytes = ROWS_PER_PATCH * tower.widest * FLOAT_BYTES
    if config.spec.vision.mrope_axes:
        token_bytes = QWEN_PATCHES_PER_TOKEN * patch_bytes
        return VisionFootprint(tower.parameters, encoded_bytes, token_bytes, MAX_IMAGE_TOKENS)
    return VisionFootprint(tower.parameters, encoded_bytes + PLANNED_PATCHES * patch_bytes)
