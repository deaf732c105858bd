"""Partitions a model: its layers among pipeline parallel stages, its heads among tensor parallel ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from graft_common.errors import LaunchError
from graft_proto.shard_pb2 import Description


@dataclass(frozen=True)
class RankPartition:
    layers: range
    heads: range

    def cached_layers(self, model: Description) -> int:
        """Its layers, and the padding that makes its cache groups equal in size."""
        sizes = [sum(layer in self.layers for layer in group.layers) for group in model.cache_groups]
        return len(sizes) * max(sizes) if sizes else len(self.layers)

    def kv_width(self, model: Description) -> int:
        """The features of one token's keys in a layer."""
        by_group = ((model.heads // shape.heads, shape.head_size) for shape in model.kv_shapes)
        first, last = self.heads[0], self.heads[-1]
        return max(((last // group - first // group + 1) * size for group, size in by_group), default=0)

    def of_layers(self, model: Description) -> float:
        return len(self.heads) / model.heads * len(self.layers) / model.layers

    def of_state(self, model: Description) -> float:
        layers = model.state_layers or range(model.layers)
        return len(self.heads) / model.heads * sum(layer in self.layers for layer in layers) / len(layers)

    def of_weights(self, model: Description) -> float:
        """The first stage has the embedding and the last the head, even where those are tied."""
        of_stage = len(self.heads) / model.heads
        if len(self.layers) == model.layers:
            return of_stage
        tables = (self.layers.start == 0) + (self.layers.stop == model.layers)
        parameters = len(self.layers) * model.layer_parameters + tables * model.table_parameters
        return of_stage * parameters / model.parameters


def layer_bounds(layers: int, memories: Sequence[int]) -> list[int]:
    """In proportion to each stage's memory, and at least one for each."""
    if len(memories) > layers:
        raise LaunchError(
            f"The model's {layers} layers cannot fill {len(memories)} stages: lower --pipeline-stages."
        )
    counts = [1] * len(memories)
    for _ in range(layers - len(memories)):
        roomiest = max(range(len(counts)), key=lambda stage: memories[stage] / (counts[stage] + 1))
        counts[roomiest] += 1
    return [0, *accumulate(counts)]


def head_bounds(heads: int, kv_heads: int, shards: int) -> list[int]:
    if shards > heads:
        raise LaunchError(
            f"The model's {heads} attention heads cannot fill {shards} shards: lower --num-shard."
        )
    group = heads // kv_heads
    # Whole groups spare the ranks from holding copies of a KV head, if no rank gets more work for it.
    by_group = shards <= kv_heads and math.ceil(kv_heads / shards) * group == math.ceil(heads / shards)
    unit = group if by_group else 1
    each, extra = divmod(heads // unit, shards)
    return [0, *accumulate(unit * (each + (rank < extra)) for rank in range(shards))]
