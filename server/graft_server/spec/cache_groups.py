"""Splits a decoder's layers into groups that keep the same tokens."""

import math
from collections import defaultdict
from dataclasses import dataclass

from graft_server.spec.model import ModelSpec

# Each has a block table for every request.
MAX_GROUPS = 8


@dataclass(frozen=True)
class CacheGroup:
    # None if its layers see the whole sequence.
    window: int | None
    layers: tuple[int, ...]


def cache_groups(spec: ModelSpec) -> list[CacheGroup]:
    """Groups of about one size, since a block is as large as the largest group needs."""
    if spec.is_encoder:
        return []
    by_window: dict[int | None, list[int]] = defaultdict(list)
    for layer in spec.kv_shapes:
        by_window[spec.sliding_windows[layer] if spec.sliding_windows else None].append(layer)
    if not by_window:
        return [CacheGroup(None, ())]

    def group_count(size: int) -> int:
        return sum(math.ceil(len(layers) / size) for layers in by_window.values())

    def cost(size: int) -> int:
        """Full attention counts twice, since its padding is nearly all that a long request wastes."""
        return size * (group_count(size) + math.ceil(len(by_window.get(None, ())) / size))

    sizes = [size for size in range(spec.num_layers, 0, -1) if group_count(size) <= MAX_GROUPS]
    size = min(sizes, key=cost, default=spec.num_layers)
    counts = {window: math.ceil(len(layers) / size) for window, layers in by_window.items()}
    # Dealt out in turn, so that each stage of a pipeline has about as many layers of each group.
    return [
        CacheGroup(window, tuple(layers[first :: counts[window]]))
        for window, layers in by_window.items()
        for first in range(counts[window])
    ]
