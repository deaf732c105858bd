"""The part of a layer that mixes tokens, in each of its kinds."""

from dataclasses import dataclass
from typing import TypeAlias

from graft_server.kernels.interface import Activation

# Each matrix's [outputs, inputs].
Shapes: TypeAlias = list[tuple[int, int]]


@dataclass(frozen=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_size: int
    # The earlier layer whose cache it reads, if it has no keys and values of its own.
    kv_layer: int | None = None
    # Whether the key's projection makes the values too.
    key_is_value: bool = False
    # Whether each head's query is followed by a gate for its output.
    output_gate: bool = False

    @property
    def kv_shape(self) -> tuple[int, int]:
        return self.num_kv_heads, self.head_size

    def projections(self, hidden: int) -> Shapes:
        queries, keys = self.num_heads * self.head_size, self.num_kv_heads * self.head_size
        own_keys = [(keys, hidden)] * (2 if self.kv_layer is None else 0)
        return [(queries * (1 + self.output_gate), hidden), *own_keys, (hidden, queries)]


@dataclass(frozen=True)
class LatentAttentionSpec:
    """DeepSeek's multi-head latent attention (MLA)."""

    num_heads: int
    # None if one projection makes the queries.
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int

    @property
    def kv_shape(self) -> tuple[int, int]:
        return 1, self.qk_rope_head_dim + self.kv_lora_rank

    def projections(self, hidden: int) -> Shapes:
        heads, rank = self.num_heads, self.q_lora_rank
        queries = heads * (self.qk_nope_head_dim + self.qk_rope_head_dim)
        return [
            *([(rank, hidden), (queries, rank)] if rank else [(queries, hidden)]),
            (self.kv_shape[1], hidden),
            (heads * (self.qk_nope_head_dim + self.v_head_dim), self.kv_lora_rank),
            (hidden, heads * self.v_head_dim),
        ]


@dataclass(frozen=True)
class ScanSpec:
    """A convolution, and then a matrix of state for each head. Groups of heads share a key and a query."""

    module: str
    num_heads: int
    num_groups: int
    key_size: int
    value_size: int
    conv_kernel: int
    conv_activation: Activation

    @property
    def conv_channels(self) -> int:
        return 2 * self.num_groups * self.key_size + self.num_heads * self.value_size

    @property
    def state_size(self) -> int:
        return self.num_heads * self.key_size * self.value_size + (self.conv_kernel - 1) * self.conv_channels

    def projections(self, hidden: int) -> Shapes:
        values = self.num_heads * self.value_size
        return [(self.conv_channels, hidden), (values + self.num_heads, hidden), (hidden, values)]


@dataclass(frozen=True)
class GatedDeltaNetSpec(ScanSpec):
    # Qwen3-Next's two projections hold all that belongs to one group, and then the next group's.
    interleaved: bool = False


@dataclass(frozen=True)
class Mamba2Spec(ScanSpec):
    """Its B is the key, C the query and x the value."""

    bias: bool
    conv_bias: bool
    dt_limit: tuple[float, float]


@dataclass(frozen=True)
class ShortConvSpec:
    """LFM2's convolution between two gates."""

    module: str
    channels: int
    conv_kernel: int
    bias: bool

    @property
    def state_size(self) -> int:
        return (self.conv_kernel - 1) * self.channels

    def projections(self, hidden: int) -> Shapes:
        return [(3 * self.channels, hidden), (hidden, self.channels)]


MixerSpec: TypeAlias = AttentionSpec | LatentAttentionSpec | GatedDeltaNetSpec | Mamba2Spec | ShortConvSpec
