"""Binds the plain torch kernels to weights and buffers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from graft_server.kernels.interface import (
    BLOCK_SIZE,
    Activation,
    AdapterTensors,
    AttentionConfig,
    Batch,
    LogitsFilter,
    NormWeights,
    Op,
    PendingSamples,
    Row,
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


def in_order(ops: Sequence[Op]) -> Op:
    def run(batch: Batch) -> None:
        for op in ops:
            op(batch)

    return run


class ReferenceBatch:
    def __init__(self, rows: Sequence[Row], device: torch.device) -> None:
        self.rows = rows
        self.lengths = [len(row.tokens) for row in rows]
        self.tokens = sum(self.lengths)
        self.ids = torch.tensor([token for row in rows for token in row.tokens], device=device)
        self.positions = torch.cat([torch.arange(len(row.tokens)) + row.start for row in rows]).to(device)
        self.prompt_lengths = torch.tensor(
            [row.prompt_length for row in rows for _ in row.tokens], device=device
        )
        self._slots: dict[int, list[Tensor]] = {}
        owners = [row.adapter for row in rows for _ in row.tokens]
        self.adapter_masks = [
            (adapter, torch.tensor([owner is adapter for owner in owners], device=device))
            for adapter in dict.fromkeys(owners)
            if adapter is not None
        ]

    def slots(self, cache: PagedCache) -> list[Tensor]:
        """For each row, where all of its tokens so far are in the cache."""
        if cache.group not in self._slots:
            self._slots[cache.group] = [_slots(row, cache).to(self.ids.device) for row in self.rows]
        return self._slots[cache.group]


def _slots(row: Row, cache: PagedCache) -> Tensor:
    blocks = torch.tensor(row.blocks[cache.group :: cache.groups], dtype=torch.long)
    slots = blocks[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)
    return slots.flatten()[: row.start + len(row.tokens)]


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

    def view_cache(
        self, cache: PagedCache, group: int, groups: int, scales: Tensor | None = None
    ) -> PagedCache:
        return cache.view(group, groups, scales)

    def new_batch(self, rows: Sequence[Row]) -> ReferenceBatch:
        return ReferenceBatch(rows, self.device)

    def sequence(self, ops: Sequence[Op]) -> Op:
        return in_order(ops)

    def capture_graph(self, op: Op, max_rows: int, max_rank: int) -> Op:
        return op

    def embed(
        self, table: DenseWeight, out: Tensor, *, first: int, scale: float, module_id: int | None
    ) -> Op:
        def run(batch: ReferenceBatch) -> None:
            ids = batch.positions if module_id is None else batch.ids
            out[: batch.tokens] = embed_with_lora(ids, table, first, module_id, batch.adapter_masks) * scale

        return run

    def norm(
        self, residual: Tensor, delta: Tensor | None, delta_scale: float, norm: NormWeights, out: Tensor
    ) -> Op:
        norm = self._on_device(norm)

        def run(batch: ReferenceBatch) -> None:
            x = residual[: batch.tokens]
            if delta is not None:
                x += delta_scale * delta[: batch.tokens]
            out[: batch.tokens] = normalize(x, x.shape[1], norm, batch.adapter_masks)

        return run

    def qk_norm(self, x: Tensor, columns: range, head_size: int, norm: NormWeights) -> Op:
        norm = self._on_device(norm)

        def run(batch: ReferenceBatch) -> None:
            own = x[: batch.tokens, columns.start : columns.stop]
            own.copy_(normalize(own, head_size, norm, batch.adapter_masks))

        return run

    def add(self, x: Tensor, gate: Tensor | None, out: Tensor) -> Op:
        def run(batch: ReferenceBatch) -> None:
            used = slice(batch.tokens)
            out[used] += x[used] if gate is None else x[used] * gate[used, :1].sigmoid()

        return run

    def linear(self, x: Tensor, weight: ReferenceWeight, out: Tensor) -> Op:
        def run(batch: ReferenceBatch) -> None:
            out[: batch.tokens] = linear_with_lora(x[: batch.tokens], weight, batch.adapter_masks)

        return run

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> Op:
        def run(batch: ReferenceBatch) -> None:
            out[: batch.tokens] = activate(x[: batch.tokens], activation, gated=x.shape != out.shape)

        return run

    def rope_cos_sin(self, inv_freq: Tensor, attention_scaling: float, out: Tensor) -> Op:
        def run(batch: ReferenceBatch) -> None:
            lengths = torch.maximum(batch.prompt_lengths, batch.positions + 1).clamp(max=len(inv_freq))
            theta = batch.positions[:, None].float() * inv_freq[lengths - 1]
            out[: batch.tokens] = torch.cat([theta.cos(), theta.sin()], dim=1) * attention_scaling

        return run

    def rope_and_cache(
        self, qkv: Tensor, cos_sin: Tensor | None, cache: PagedCache, interleaved: bool = False
    ) -> Op:
        _, kv_heads, head_size = cache.keys.shape

        def run(batch: ReferenceBatch) -> None:
            heads = qkv[: batch.tokens].view(batch.tokens, -1, head_size)
            if cos_sin is not None:
                apply_rope(heads[:, :-kv_heads], cos_sin[: batch.tokens], interleaved)
            rows = zip(batch.slots(cache), batch.rows, strict=True)
            slots = torch.cat([own[row.start :] for own, row in rows])
            keys, values = (heads[:, -2 * kv_heads :] / cache.scales.view(-1, 1)).chunk(2, dim=1)
            cache.keys[slots] = saturating_cast(keys, cache.keys.dtype)
            cache.values[slots] = saturating_cast(values, cache.values.dtype)

        return run

    def attention(self, qkv: Tensor, cache: PagedCache, config: AttentionConfig, out: Tensor) -> Op:
        def run(batch: ReferenceBatch) -> None:
            queries = qkv[: batch.tokens, : out.shape[1]].view(batch.tokens, config.head_bounds[-1], -1)
            rows = zip(torch.split(queries, batch.lengths), batch.slots(cache), strict=True)
            out[: batch.tokens] = torch.cat(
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
            used = slice(batch.tokens)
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
