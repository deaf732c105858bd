"""Binds the plain torch kernels to weights and buffers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import Tensor

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import (
    BLOCK_SIZE,
    Activation,
    ActivationDtypes,
    AdapterTensors,
    AttentionConfig,
    BackendOp,
    BatchT,
    ClampedSwiglu,
    ColumnRun,
    LogitsFilter,
    NormWeights,
    PendingSamples,
    PreparedBatch,
    RoutingConfig,
    ScanConfig,
)
from graft_server.kernels.quantized import Quantized
from graft_server.kernels.reference import recurrent, sampling
from graft_server.kernels.reference.adapter import ReferenceAdapter
from graft_server.kernels.reference.attention import (
    CacheMemory,
    PagedCache,
    apply_rope,
    attend,
    saturating_cast,
)
from graft_server.kernels.reference.batch import ReferenceBatch
from graft_server.kernels.reference.linear import (
    DenseWeight,
    QuantizedWeight,
    ReferenceWeight,
    activate,
    embed_with_lora,
    linear_with_lora,
)
from graft_server.kernels.reference.moe import fused_moe
from graft_server.kernels.reference.norm import normalize

Op: TypeAlias = BackendOp[ReferenceBatch]


def in_order(ops: Sequence[BackendOp[BatchT]]) -> BackendOp[BatchT]:
    def run(batch: BatchT) -> None:
        for op in ops:
            op(batch)

    return run


def copy_columns(x: Tensor, runs: Sequence[ColumnRun], out: Tensor) -> BackendOp[PreparedBatch]:
    pairs = [(source + i, target + i) for source, target, width in runs for i in range(width)]
    sources, targets = torch.tensor(pairs).T.contiguous().to(x.device)

    def run(batch: PreparedBatch) -> None:
        columns = x[: batch.num_tokens].index_select(1, sources)
        out[: batch.num_tokens].index_copy_(1, targets, columns.to(out.dtype))

    return run


class ReferenceKernels:
    name = "reference"
    is_async = False
    activation_dtypes = ActivationDtypes()

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self._dtype = dtype

    def pack_weight(
        self, slices: Sequence[Tensor | Quantized], bias: Tensor | None, module_id: int
    ) -> ReferenceWeight:
        rest = self._vector(bias), [len(each) for each in slices], module_id
        dense = [each for each in slices if isinstance(each, Tensor)]
        if len(dense) == len(slices):
            return DenseWeight(torch.cat(dense).to(self.device, self._dtype), *rest)
        copies = [
            each.to(self.device, self._dtype, copy=True) if isinstance(each, Tensor) else each.to(self.device)
            for each in slices
        ]
        return QuantizedWeight(copies, self._dtype, *rest)

    def pack_adapter(self, tensors: AdapterTensors) -> ReferenceAdapter:
        # A copy, since a slice would keep its whole file mapped.
        return ReferenceAdapter(tensors, torch.device("cpu"), copy=True)

    def upload_adapter(self, adapter: ReferenceAdapter) -> ReferenceAdapter:
        return ReferenceAdapter(adapter.tensors, self.device, copy=False)

    def new_cache(self, blocks: int, kv_heads: int, head_size: int, fp8: bool = False) -> PagedCache:
        dtype = torch.float8_e4m3fn if fp8 else self._dtype
        both = torch.empty(2, blocks * BLOCK_SIZE, kv_heads, head_size, dtype=dtype, device=self.device)
        return PagedCache(CacheMemory(both.unbind()), torch.ones(2, kv_heads))

    def view_cache(
        self,
        cache: PagedCache,
        group: int,
        scales: Tensor | None = None,
        shape: tuple[int, int] | None = None,
    ) -> PagedCache:
        return cache.view(group, scales, shape)

    def resize_cache(self, cache: PagedCache, blocks: int) -> None:
        cache.resize(blocks)

    def prepare_batch(self, batch: ForwardBatch[ReferenceAdapter]) -> ReferenceBatch:
        return ReferenceBatch(batch, self.device)

    def sequence(self, ops: Sequence[Op]) -> Op:
        return in_order(ops)

    def capture_graph(self, op: Op, max_rows: int, max_rank: int) -> Op:
        return op

    def embed(
        self,
        table: ReferenceWeight,
        out: Tensor,
        *,
        first: int,
        scale: float,
        module_id: int | None,
        by_position: bool = False,
    ) -> Op:
        def run(batch: ReferenceBatch) -> None:
            ids = batch.positions if by_position else batch.token_ids
            out[: batch.num_tokens] = (
                embed_with_lora(ids, table, first, module_id, batch.adapter_masks) * scale
            )

        return run

    def norm(
        self, residual: Tensor, delta: Tensor | None, delta_scale: float, norm: NormWeights, out: Tensor
    ) -> Op:
        norm = self._on_device(norm)

        def run(batch: ReferenceBatch) -> None:
            x = residual[: batch.num_tokens]
            if delta is not None:
                x += delta_scale * delta[: batch.num_tokens]
            out[: batch.num_tokens] = normalize(x, x.shape[1], norm, batch.adapter_masks)

        return run

    def qk_norm(self, x: Tensor, columns: range, head_size: int, norm: NormWeights) -> Op:
        norm = self._on_device(norm)

        def run(batch: ReferenceBatch) -> None:
            own = x[: batch.num_tokens, columns.start : columns.stop]
            own.copy_(normalize(own, head_size, norm, batch.adapter_masks))

        return run

    def add(self, x: Tensor, gate: Tensor | None, out: Tensor, scale: float = 1) -> Op:
        def run(batch: ReferenceBatch) -> None:
            used = slice(batch.num_tokens)
            out[used] += x[used] if gate is None else x[used] * gate[used, :1].sigmoid()
            out[used] *= scale

        return run

    def copy_columns(self, x: Tensor, runs: Sequence[ColumnRun], out: Tensor) -> Op:
        return copy_columns(x, runs, out)

    def gate(self, gate: Tensor, activation: Activation, x: Tensor, out: Tensor) -> Op:
        def run(batch: ReferenceBatch) -> None:
            used = slice(batch.num_tokens)
            out[used] = activate(gate[used], activation, gated=False) * x[used]

        return run

    def scale_by_position(self, x: Tensor, beta: float, period: int) -> Op:
        def run(batch: ReferenceBatch) -> None:
            x[: batch.num_tokens] *= 1 + beta * (batch.positions[:, None] // period).log1p()

        return run

    def linear(self, x: Tensor, weight: ReferenceWeight, out: Tensor) -> Op:
        def run(batch: ReferenceBatch) -> None:
            out[: batch.num_tokens] = linear_with_lora(x[: batch.num_tokens], weight, batch.adapter_masks)

        return run

    def linear_per_head(self, x: Tensor, weights: Sequence[ReferenceWeight], out: Tensor) -> Op:
        heads = zip(x.chunk(len(weights), 1), weights, out.chunk(len(weights), 1), strict=True)
        return in_order([self.linear(*each) for each in heads])

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> Op:
        def run(batch: ReferenceBatch) -> None:
            out[: batch.num_tokens] = activate(x[: batch.num_tokens], activation, gated=x.shape != out.shape)

        return run

    def rope_cos_sin(self, inv_freq: Tensor, attention_scaling: float, out: Tensor) -> Op:
        def run(batch: ReferenceBatch) -> None:
            lengths = torch.maximum(batch.prompt_lens, batch.positions + 1).clamp(max=len(inv_freq))
            theta = batch.positions[:, None].float() * inv_freq[lengths - 1]
            out[: batch.num_tokens] = torch.cat([theta.cos(), theta.sin()], dim=1) * attention_scaling

        return run

    def rope(self, queries: Tensor, cos_sin: Tensor, head_size: int) -> Op:
        heads = queries.view(len(queries), -1, head_size)
        return lambda batch: apply_rope(heads[: batch.num_tokens], cos_sin[: batch.num_tokens], False)

    def rope_and_cache(
        self, qkv: Tensor, cos_sin: Tensor | None, cache: PagedCache, interleaved: bool = False
    ) -> Op:
        _, kv_heads, head_size = cache.keys.shape

        def run(batch: ReferenceBatch) -> None:
            heads = qkv[: batch.num_tokens].view(batch.num_tokens, -1, head_size)
            if cos_sin is not None:
                apply_rope(heads[:, :-kv_heads], cos_sin[: batch.num_tokens], interleaved)
            rows = zip(batch.slots(cache.group), batch.query_lens, strict=True)
            slots = torch.cat([own[len(own) - new :] for own, new in rows])
            keys, values = (heads[:, -2 * kv_heads :] / cache.scales.view(-1, 1)).chunk(2, dim=1)
            cache.keys[slots] = saturating_cast(keys, cache.keys.dtype)
            cache.values[slots] = saturating_cast(values, cache.values.dtype)

        return run

    def attention(self, qkv: Tensor, cache: PagedCache, config: AttentionConfig, out: Tensor) -> Op:
        def run(batch: ReferenceBatch) -> None:
            queries = qkv[: batch.num_tokens, : out.shape[1]].view(
                batch.num_tokens, config.head_bounds[-1], -1
            )
            rows = zip(torch.split(queries, batch.query_lens), batch.slots(cache.group), strict=True)
            out[: batch.num_tokens] = torch.cat(
                [attend(own, slots, cache, config) for own, slots in rows]
            ).flatten(1)

        return run

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, bias: Tensor, activation: Activation, state: Tensor, out: Tensor
    ) -> Op:
        weight, bias = weight.to(self.device, copy=True), bias.to(self.device, copy=True)

        def run(batch: ReferenceBatch) -> None:
            for own, past in batch.sequences(state):
                out[own] = activate(recurrent.causal_conv1d(x[own], weight, past) + bias, activation, False)

        return run

    def gated_delta_rule(
        self, qkv: Tensor, dt: Tensor, beta: Tensor, config: ScanConfig, state: Tensor, out: Tensor
    ) -> Op:
        def run(batch: ReferenceBatch) -> None:
            for own, past in batch.sequences(state):
                out[own] = recurrent.gated_delta_rule(qkv[own], dt[own], beta[own], config, past)

        return run

    def mamba2_scan(
        self, qkv: Tensor, dt: Tensor, skip: Sequence[float], config: ScanConfig, state: Tensor, out: Tensor
    ) -> Op:
        def run(batch: ReferenceBatch) -> None:
            for own, past in batch.sequences(state):
                out[own] = recurrent.mamba2_scan(qkv[own], dt[own], dt.new_tensor(skip), config, past)

        return run

    def fused_moe(
        self,
        x: Tensor,
        scores: Tensor,
        routing: RoutingConfig,
        gate_up: Sequence[ReferenceWeight],
        down: Sequence[ReferenceWeight],
        activation: Activation | ClampedSwiglu,
        out: Tensor,
    ) -> Op:
        experts = list(zip(gate_up, down, strict=True))

        def run(batch: ReferenceBatch) -> None:
            used = slice(batch.num_tokens)
            out[used] = fused_moe(x[used], scores[used], routing, experts, activation, batch.adapter_masks)

        return run

    def overwrite_logits(self, x: Tensor, adapter: ReferenceAdapter, logits: Tensor) -> None:
        if own := adapter.tensors.head:
            logits[:, own.ids] = x @ own.rows.float().T

    def apply_token_bitmask(self, logits: Tensor, masks: Mapping[int, bytes]) -> None:
        for row, token_bitmask in masks.items():
            sampling.apply_token_bitmask(logits[row], token_bitmask)

    def filter_logits(self, logits: Tensor, rows: Sequence[LogitsFilter]) -> None:
        for each in rows:
            sampling.filter_logits(logits[each.row], each)

    def sample(
        self, logits: Tensor, quantiles: Sequence[float], keep_at: int | None = None
    ) -> PendingSamples:
        samples = [sampling.sample(logits[row], quantile) for row, quantile in enumerate(quantiles)]
        return lambda: samples

    def _on_device(self, norm: NormWeights) -> NormWeights:
        return replace(
            norm, weight=norm.weight.to(self.device, torch.float32, copy=True), bias=self._vector(norm.bias)
        )

    def _vector(self, vector: Tensor | None) -> Tensor | None:
        return None if vector is None else vector.to(self.device, torch.float32, copy=True)
