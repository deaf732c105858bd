"""What a back end provides.

A kernel is bound once to its weights and buffers, which gives an `Op`. A forward pass is a fixed
sequence of them, so a back end is free to run it with no Python in between. Buffers are float32
with a row for each token; a step uses their first rows.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from graft_server.kernels.quantized import Quantized

BLOCK_SIZE = 16

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu"]

# Each back end has its own types for these. The first three have `nbytes`; a batch has `tokens`.
Weight: TypeAlias = Any
Cache: TypeAlias = Any
Adapter: TypeAlias = Any
Batch: TypeAlias = Any

Op: TypeAlias = Callable[[Batch], None]
# Waits for each row's token, its logit, and the row's log-sum-exp, which is NaN for a broken row.
PendingSamples: TypeAlias = Callable[[], list[tuple[int, float, float]]]


class Row(NamedTuple):
    """One request's new tokens."""

    # An async back end also takes ~n for the token that `sample` last kept at n.
    tokens: list[int]
    start: int
    # One id for each cache group, block after block.
    blocks: list[int]
    adapter: Adapter | None
    # Some kinds of RoPE depend on it.
    prompt_length: int = 0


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
    # How many tokens a token sees, itself included.
    sliding_window: int | None = None
    causal: bool = True
    # A scaled score s becomes soft_cap * tanh(s / soft_cap).
    soft_cap: float | None = None


class LogitsFilter(NamedTuple):
    """Filters for one row of logits, applied in this order. Zero turns one off."""

    row: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float = 0


class Kernels(Protocol):
    name: str
    device: torch.device
    # Whether kernels return before they have run, so that a step can start behind another.
    is_async: bool

    def pack_weight(
        self, slices: Sequence[Tensor | Quantized], bias: Tensor | None, module_id: int
    ) -> Weight:
        """A fused projection, from its slices' [outputs, inputs] matrices.

        Quantized ones stay packed, and may differ in kind, group and order. A table is never quantized.
        """

    def pack_adapter(self, tensors: AdapterTensors) -> Adapter:
        """In host memory. Safe to call from any thread while steps run."""

    def upload_adapter(self, adapter: Adapter) -> Adapter:
        """The copy that steps use. On a CPU it takes no further memory."""

    def new_cache(self, blocks: int, kv_heads: int, head_size: int, fp8: bool = False) -> Cache:
        """Memory for one layer's keys and values, or for one layer of each cache group.

        FP8 is e4m3fn, and saturates.
        """

    def view_cache(self, cache: Cache, group: int, groups: int, scales: Tensor | None = None) -> Cache:
        """The same memory, for a layer whose blocks are `row.blocks[group::groups]`.

        FP8 may hold keys and values divided by `scales`: float32 [2, KV heads], keys first.
        """

    def new_batch(self, rows: Sequence[Row]) -> Batch: ...

    def sequence(self, ops: Sequence[Op]) -> Op:
        """One op that runs these in order. They may include ops from elsewhere: collectives."""

    def capture_graph(self, op: Op, max_rows: int, max_rank: int) -> Op:
        """The same op, which a GPU replays as a graph for steps of single tokens within these bounds."""

    def embed(self, table: Weight, out: Tensor, *, first: int, scale: float, module_id: int | None) -> Op:
        """Looks up each token's id, with its adapter; or without a module id, its position.

        The table holds the entries from `first` on, and any other gives zeros.
        """

    def norm(
        self, residual: Tensor, delta: Tensor | None, delta_scale: float, norm: NormWeights, out: Tensor
    ) -> Op:
        """Adds the scaled delta to the residual, and writes its norm. `out` may be `residual`."""

    def qk_norm(self, x: Tensor, columns: range, head_size: int, norm: NormWeights) -> Op:
        """In place, each head among the columns alone. The weight is one head's, or all of theirs."""

    def add(self, x: Tensor, gate: Tensor | None, out: Tensor) -> Op:
        """out += x, times the sigmoid of the gate's first column if there is one."""

    def linear(self, x: Tensor, weight: Weight, out: Tensor) -> Op:
        """With the LoRA that each token's adapter has for the weight's module."""

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> Op:
        """If x is twice as wide as out, its first half is activated and gates the second."""

    def rope_cos_sin(self, inv_freq: Tensor, attention_scaling: float, out: Tensor) -> Op:
        """Writes each token's cosines and then its sines, times `attention_scaling`.

        `inv_freq` is float32, with a row for each length from 1 up; the last serves all longer ones.
        A token's length is its prompt's, or its position + 1 if that is more.
        """

    def rope_and_cache(
        self, qkv: Tensor, cos_sin: Tensor | None, cache: Cache, interleaved: bool = False
    ) -> Op:
        """`cos_sin` is what `rope_cos_sin` wrote. Its width is the number of features that rotate.

        Among those, feature i pairs with i + half; or if interleaved, 2i with 2i + 1.
        """

    def attention(self, qkv: Tensor, cache: Cache, config: AttentionConfig, out: Tensor) -> Op:
        """Takes the queries from `qkv`, and every key and value from the cache."""

    def fused_moe(
        self,
        x: Tensor,
        scores: Tensor,
        top_k: int,
        gate_up: Sequence[Weight],
        down: Sequence[Weight],
        activation: Activation,
        out: Tensor,
        renormalize: bool = True,
    ) -> Op:
        """Each token takes its best experts, with a softmax over those if `renormalize`, else over all."""

    def overwrite_logits(self, x: Tensor, adapter: Adapter, logits: Tensor) -> None:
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
