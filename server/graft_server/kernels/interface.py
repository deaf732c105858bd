"""What a back end provides.

A kernel is bound once to its weights and buffers, which gives an `Op`. A forward pass is a fixed
sequence of them, so a back end is free to run it with no Python in between. Buffers have a row
for each token, and a step uses their first rows. They are float32 or of the back end's
`activation_dtypes`. Where a kernel says so, it also takes a slice of a buffer's columns.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.quantized import Quantized

BLOCK_SIZE = 16
# A cache may round its head size up to a multiple of this.
HEAD_PADDING = 16

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "identity"]


class Packed(Protocol):
    @property
    def nbytes(self) -> int: ...


class PreparedBatch(Protocol):
    @property
    def num_tokens(self) -> int: ...


WeightT = TypeVar("WeightT", bound=Packed)
CacheT = TypeVar("CacheT", bound=Packed)
AdapterT = TypeVar("AdapterT", bound=Packed)
BatchT = TypeVar("BatchT", bound=PreparedBatch)

BackendOp: TypeAlias = Callable[[BatchT], None]
# Waits for each row's token, its logit, and the row's log-sum-exp, which is NaN for a broken row.
PendingSamples: TypeAlias = Callable[[], list[tuple[int, float, float]]]


@dataclass(frozen=True)
class DeviceSamples:
    """The `PendingSamples` of an async back end, whose tokens later kernels can read at once."""

    tokens: Tensor
    wait: PendingSamples

    def __call__(self) -> list[tuple[int, float, float]]:
        return self.wait()


class ActivationDtypes(NamedTuple):
    """For the large buffers that matmuls read and write. The residual and the logits stay float32."""

    inputs: torch.dtype = torch.float32
    outputs: torch.dtype = torch.float32


@dataclass(frozen=True)
class LoraWeights:
    """Turns one slice y = Wx + bias of a projection into gain * (y + scale * BAx) + shift."""

    a: Tensor
    b: Tensor
    scale: float
    # Both or neither.
    gain: Tensor | None = None
    shift: Tensor | None = None


@dataclass(frozen=True)
class TokenRows:
    """Rows of the embedding or the head that an adapter replaces or adds. No LoRA applies to them."""

    # Ascending.
    ids: list[int]
    rows: Tensor


@dataclass(frozen=True)
class AdapterTensors:
    """An adapter's share on one rank.

    For the embedding, A has a row for each entry of the table. For a norm the rank is
    zero, and the gain and shift take the place of the norm's weight and bias.
    """

    loras: Mapping[int, Sequence[LoraWeights | None]]
    embedding: TokenRows | None = None
    head: TokenRows | None = None
    # Set on all ranks if the LoRA ranks of their shares may differ.
    uneven: bool = False


@dataclass(frozen=True)
class NormWeights:
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    # LayerNorm subtracts the mean; RMSNorm does not.
    centered: bool
    module_id: int


@dataclass(frozen=True)
class AttentionConfig:
    # KV head h serves query heads [head_bounds[h], head_bounds[h + 1]).
    head_bounds: tuple[int, ...]
    scale: float
    # How many tokens a token sees, itself included. Unless causal, it sees as far ahead as behind.
    sliding_window: int | None = None
    causal: bool = True
    # A scaled score s becomes soft_cap * tanh(s / soft_cap).
    soft_cap: float | None = None
    # For each query head, a score that joins the softmax and has no value. Empty for none.
    sinks: tuple[float, ...] = ()


@dataclass(frozen=True)
class ScanConfig:
    """Each head has a state S of [key_size, value_size], and each token multiplies it by exp(rate * dt).

    dt is softplus(the token's input + dt_bias), clamped to `dt_limit`.
    """

    # The query and the key of group g serve heads [head_bounds[g], head_bounds[g + 1]).
    head_bounds: tuple[int, ...]
    key_size: int
    value_size: int
    # For each head.
    rates: tuple[float, ...]
    dt_bias: tuple[float, ...]
    dt_limit: tuple[float, float] = (0, math.inf)


@dataclass(frozen=True)
class RoutingConfig:
    """How a token chooses experts by their scores, and weighs them."""

    top_k: int
    # Whether the weights of a token's experts add up to one, before `scales`.
    renormalize: bool = True
    # Whether a weight is its score's sigmoid, rather than its share of a softmax.
    sigmoid: bool = False
    # With sigmoids: added to them for the choice alone, if there are any.
    biases: tuple[float, ...] = ()
    # With sigmoids: experts lie in equal groups, and a token chooses within those whose best two are best.
    num_groups: int = 1
    top_groups: int = 1
    # Each expert's weight is multiplied by its own, if there are any.
    scales: tuple[float, ...] = ()


class ClampedSwiglu(NamedTuple):
    """gpt-oss's activation. Gates g and values u alternate, and give g * sigmoid(alpha * g) * (u + 1).

    First g is clamped from above, and u on both sides.
    """

    alpha: float
    limit: float


class ColumnRun(NamedTuple):
    source: int
    target: int
    width: int


class LogitsFilter(NamedTuple):
    """Filters for one row of logits, applied in this order. Zero turns one off."""

    row: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float = 0


class Backend(Protocol[WeightT, CacheT, AdapterT, BatchT]):
    """Each has its own types for a weight, a cache, an adapter and a batch."""

    name: str
    device: torch.device
    # Whether kernels return before they have run, so that a step can start behind another.
    is_async: bool
    activation_dtypes: ActivationDtypes

    def pack_weight(
        self, slices: Sequence[Tensor | Quantized], bias: Tensor | None, module_id: int
    ) -> WeightT:
        """A fused projection, from its slices' [outputs, inputs] matrices.

        Quantized ones stay packed, and may differ in kind, group and order. A table can only be q8.
        """

    def pack_adapter(self, tensors: AdapterTensors) -> AdapterT:
        """In host memory. Safe to call from any thread while steps run."""

    def upload_adapter(self, adapter: AdapterT) -> AdapterT:
        """The copy that steps use. On a CPU it takes no further memory."""

    def new_cache(self, blocks: int, kv_heads: int, head_size: int, fp8: bool = False) -> CacheT:
        """Memory for one layer's keys and values, or for one layer of each cache group.

        FP8 is e4m3fn, and saturates.
        """

    def view_cache(
        self, cache: CacheT, group: int, scales: Tensor | None = None, shape: tuple[int, int] | None = None
    ) -> CacheT:
        """The same memory, for a layer whose blocks are in this cache group's table.

        It may have a `shape` of its own (KV heads and head size), if that fits with its padding.
        FP8 may hold keys and values divided by `scales`: float32 [2, KV heads], keys first.
        """

    def resize_cache(self, cache: CacheT, blocks: int) -> None:
        """Forgets what it held. Only for GPUs, whose caches are sized by a profile run."""

    def prepare_batch(self, batch: ForwardBatch[AdapterT]) -> BatchT:
        """Once a step, for all of its ops."""

    def sequence(self, ops: Sequence[BackendOp[BatchT]]) -> BackendOp[BatchT]:
        """One op that runs these in order. They may include ops from elsewhere: collectives."""

    def capture_graph(self, op: BackendOp[BatchT], max_rows: int, max_rank: int) -> BackendOp[BatchT]:
        """The same op, which a GPU replays as a graph for steps within these bounds. A row is a token."""

    def embed(
        self,
        table: WeightT,
        out: Tensor,
        *,
        first: int,
        scale: float,
        module_id: int | None,
        by_position: bool = False,
    ) -> BackendOp[BatchT]:
        """Looks up each token's id or position. Its adapter applies if there is a module id.

        The table holds the entries from `first` on, and any other gives zeros.
        """

    def norm(
        self, residual: Tensor, delta: Tensor | None, delta_scale: float, norm: NormWeights, out: Tensor
    ) -> BackendOp[BatchT]:
        """Adds the scaled delta to the residual, and writes its norm. `out` may be `residual`."""

    def qk_norm(self, x: Tensor, columns: range, head_size: int, norm: NormWeights) -> BackendOp[BatchT]:
        """In place, each head among the columns alone. The weight is one head's, or all of theirs."""

    def add(self, x: Tensor, gate: Tensor | None, out: Tensor, scale: float = 1) -> BackendOp[BatchT]:
        """out += x, times the sigmoid of the gate's first column if there is one. Then out *= scale."""

    def copy_columns(self, x: Tensor, runs: Sequence[ColumnRun], out: Tensor) -> BackendOp[BatchT]:
        """The other columns of `out` stay as they are."""

    def gate(self, gate: Tensor, activation: Activation, x: Tensor, out: Tensor) -> BackendOp[BatchT]:
        """out = activation(gate) * x. All take slices of columns, and `out` may be either of the others."""

    def scale_by_position(self, x: Tensor, beta: float, period: int) -> BackendOp[BatchT]:
        """In place, times 1 + beta * log(1 + position // period). It takes a slice of columns."""

    def linear(self, x: Tensor, weight: WeightT, out: Tensor) -> BackendOp[BatchT]:
        """With the LoRA that each token's adapter has for the weight's module."""

    def linear_per_head(self, x: Tensor, weights: Sequence[WeightT], out: Tensor) -> BackendOp[BatchT]:
        """Each of the equal runs of x's columns goes through its own weight. Module ids are consecutive."""

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> BackendOp[BatchT]:
        """If x is twice as wide as out, its first half is activated and gates the second."""

    def rope_cos_sin(self, inv_freq: Tensor, attention_scaling: float, out: Tensor) -> BackendOp[BatchT]:
        """Writes each token's cosines and then its sines, times `attention_scaling`.

        `inv_freq` is float32, with a row for each length from 1 up; the last serves all longer ones.
        A token's length is its prompt's, or its position + 1 if that is more.
        """

    def rope(self, queries: Tensor, cos_sin: Tensor, head_size: int) -> BackendOp[BatchT]:
        """For a layer that reads another's cache. In place, as in `rope_and_cache`."""

    def rope_and_cache(
        self, qkv: Tensor, cos_sin: Tensor | None, cache: CacheT, interleaved: bool = False
    ) -> BackendOp[BatchT]:
        """`cos_sin` is what `rope_cos_sin` wrote. Its width is the number of features that rotate.

        Among those, feature i pairs with i + half; or if interleaved, 2i with 2i + 1.
        """

    def attention(
        self, qkv: Tensor, cache: CacheT, config: AttentionConfig, out: Tensor
    ) -> BackendOp[BatchT]:
        """Takes the queries from `qkv`, and every key and value from the cache."""

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, bias: Tensor, activation: Activation, state: Tensor, out: Tensor
    ) -> BackendOp[BatchT]:
        """Each channel alone. `weight` is float32 [taps, channels], and its last tap meets the token itself.

        `state` has a row of (taps - 1) * channels for each state slot, which position zero starts anew.
        """

    def gated_delta_rule(
        self, qkv: Tensor, dt: Tensor, beta: Tensor, config: ScanConfig, state: Tensor, out: Tensor
    ) -> BackendOp[BatchT]:
        """After the decay, S += outer(k, sigmoid(beta) * (v - k S)), and the result is q S / sqrt(key_size).

        `qkv` has the groups' queries, their keys, and the heads' values; q and k are normalised to length
        one. `dt` and `beta` take slices, with a column for each head. `state` has a row with all of the
        heads' S for each state slot.
        """

    def mamba2_scan(
        self, qkv: Tensor, dt: Tensor, skip: Sequence[float], config: ScanConfig, state: Tensor, out: Tensor
    ) -> BackendOp[BatchT]:
        """After the decay, S += outer(k, dt * v), and the result is q S + skip * v. Buffers are as above."""

    def fused_moe(
        self,
        x: Tensor,
        scores: Tensor,
        routing: RoutingConfig,
        gate_up: Sequence[WeightT],
        down: Sequence[WeightT],
        activation: Activation | ClampedSwiglu,
        out: Tensor,
    ) -> BackendOp[BatchT]:
        """The weighted sum of each token's experts. Those whose `gate_up` is no wider have no gate."""

    def overwrite_logits(self, x: Tensor, adapter: AdapterT, logits: Tensor) -> None:
        """Computes the columns for which the adapter has head rows of its own."""

    def apply_token_bitmask(self, logits: Tensor, masks: Mapping[int, bytes]) -> None:
        """In each of these rows, token t gets -inf unless bit t % 8 of byte t / 8 is set."""

    def filter_logits(self, logits: Tensor, rows: Sequence[LogitsFilter]) -> None:
        """In place; tokens that are left out get -inf."""

    def sample(
        self, logits: Tensor, quantiles: Sequence[float], keep_at: int | None = None
    ) -> PendingSamples:
        """Takes the token at each row's quantile, in the order of the ids; or if negative, the likeliest.

        An async back end keeps the tokens for the next step, from place `keep_at` on.
        """


# Above the kernels, these four stand for the chosen back end's types. Nothing is an instance of them.


class Weight:
    nbytes: int


class Cache:
    nbytes: int


class Adapter:
    nbytes: int


class Batch:
    num_tokens: int


Kernels: TypeAlias = Backend[Weight, Cache, Adapter, Batch]
Op: TypeAlias = BackendOp[Batch]


def opaque(backend: Backend[WeightT, CacheT, AdapterT, BatchT]) -> Kernels:
    """Hides a back end's types. That is sound while all that it is given is of its own making."""
    return cast(Kernels, backend)
