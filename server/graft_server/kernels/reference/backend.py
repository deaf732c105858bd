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
    AdapterTensors,
    AttentionConfig,
    BackendOp,
    BatchT,
    LogitsFilter,
    NormWeights,
    PendingSamples,
)
from graft_server.kernels.quantized import Quantized
from graft_server.kernels.reference import sampling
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
    fused_moe,
    linear_with_lora,
)
from graft_server.kernels.reference.norm import normalize

Op: TypeAlias = BackendOp[ReferenceBatch]


def in_order(ops: Sequence[BackendOp[BatchT]]) -> BackendOp[BatchT]:
    def run(batch: BatchT) -> None:
        for op in ops:
            op(batch)

    return run


class ReferenceKernels:
    name = "reference"
    is_async = False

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

    def view_cache(self, cache: PagedCache, group: int, scales: Tensor | None = None) -> PagedCache:
        return cache.view(group, scales)

    def resize_cache(self, cache: PagedCache, blocks: int) -> None:
        cache.resize(blocks)

    def prepare_batch(self, batch: ForwardBatch[ReferenceAdapter]) -> ReferenceBatch:
        return ReferenceBatch(batch, self.device)

    def sequence(self, ops: Sequence[Op]) -> Op:
        return in_order(ops)

    def capture_graph(self, op: Op, max_rows: int, max_rank: int) -> Op:
        return op

    def embed(
        self, table: ReferenceWeight, out: Tensor, *, first: int, scale: float, module_id: int | None
    ) -> Op:
        def run(batch: ReferenceBatch) -> None:
            ids = batch.positions if module_id is None else batch.token_ids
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

    def add(self, x: Tensor, gate: Tensor | None, out: Tensor) -> Op:
        def run(batch: ReferenceBatch) -> None:
            used = slice(batch.num_tokens)
            out[used] += x[used] if gate is None else x[used] * gate[used, :1].sigmoid()

        return run

    def linear(self, x: Tensor, weight: ReferenceWeight, out: Tensor) -> Op:
        def run(batch: ReferenceBatch) -> None:
            out[: batch.num_tokens] = linear_with_lora(x[: batch.num_tokens], weight, batch.adapter_masks)

        return run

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

    def fused_moe(
        self,
        x: Tensor,
        scores: Tensor,
        top_k: int,
        gate_up: Sequence[ReferenceWeight],
        down: Sequence[ReferenceWeight],
        activation: Activation,
        out: Tensor,
        renormalize: bool = True,
    ) -> Op:
        experts = list(zip(gate_up, down, strict=True))

        def run(batch: ReferenceBatch) -> None:
            used = slice(batch.num_tokens)
            out[used] = fused_moe(
                x[used], scores[used], top_k, experts, activation, batch.adapter_masks, renormalize
            )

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
