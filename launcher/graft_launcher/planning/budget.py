"""What one device's memory has to hold."""

import math
from dataclasses import dataclass

from graft_common.sizes import GIB, MIB


@dataclass(frozen=True)
class DeviceDefaults:
    step_tokens: int
    # For a rank's allocator, libraries and requests, beside a step's buffers.
    margin_bytes: int
    # For the KV cache and the state slots together.
    cache_share: float
    max_cache_bytes: float


# A CPU's memory belongs to other programs too, and its steps are slow enough for a long one to be felt.
CPU_DEFAULTS = DeviceDefaults(
    step_tokens=512, margin_bytes=256 * MIB, cache_share=0.5, max_cache_bytes=4 * GIB
)
GPU_DEFAULTS = DeviceDefaults(step_tokens=4096, margin_bytes=GIB, cache_share=0.9, max_cache_bytes=math.inf)


@dataclass(frozen=True)
class DeviceBudget:
    """One memory: a GPU's, or a host's, which all of its ranks share."""

    free_bytes: int
    weight_bytes: int
    # Either is zero if these ranks have no layer of its kind.
    kv_bytes_per_token: int
    state_bytes_per_slot: int
    adapter_bytes: int
    working_bytes: int = 0
    # The parts of the weights and of the working memory that only images need.
    tower_bytes: int = 0
    image_bytes: int = 0
    node: int = 0

    @property
    def spare_bytes(self) -> int:
        return self.free_bytes - self.weight_bytes - self.adapter_bytes - self.working_bytes

    def cache_bytes(self, kv_tokens: int, state_slots: int) -> int:
        return kv_tokens * self.kv_bytes_per_token + state_slots * self.state_bytes_per_slot
