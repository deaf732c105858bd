"""Binds the plain torch kernels to weights and buffers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from graft_server.kernels.interface import (
    BLOCK_SIZE,
    Activation,
    AdapterTensors,
    Batch,
    Heads,
    Narrowing,
    Norm,
    Op,
    Picks,
    Row,
)
from graft_server.kernels.quantized import Quantized
from graft_server.kernels.reference import sampling
from graft_server.kernels.reference.adapter import PlainAdapter
from graft_server.kernels.reference.attention import CacheMemory, PagedCache, attend, narrowed, rotate
from graft_server.kernels.reference.linear import (
    DenseWeight,
    PlainWeight,
    QuantizedWeight,
    activate,
    look_up,
    mix_experts,
    project,
)
from graft_server.kernels.reference.norm import normalize


def in_order(ops: Sequence[Op]) -> Op:
    def run(batch: Batch) -> None:
        for op in ops:
            op(batch)

    return run


class DeviceBatch:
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
        self.users = [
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
    runs_ahead = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self._dtype = dtype

    def pack_weight(
        self, slices: Sequence[Tensor | Quantized], bias: Tensor | None, site: int
    ) -> PlainWeight:
        rest = self._vector(bias), [len(each) for each in slices], site
        dense = [each for each in slices if isinstance(each, Tensor)]
        if len(dense) == len(slices):
            return DenseWeight(torch.cat(dense).to(self.device, self._dtype), *rest)
        copies = [
            each.to(self.device, self._dtype, copy=True) if isinstance(each, Tensor) else each.to(self.device)
            for each in slices
        ]
        return QuantizedWeight(copies, self._dtype, *rest)

    def pack_adapter(self, tensors: AdapterTensors) -> PlainAdapter:
        # A copy, since a slice would keep its whole file mapped.
        return PlainAdapter(tensors, torch.device("cpu"), copy=True)

    def upload_adapter(self, adapter: PlainAdapter) -> PlainAdapter:
        return PlainAdapter(adapter.tensors, self.device, copy=False)

    def new_cache(self, blocks: int, kv_heads: int, head_size: int, fp8: bool = False) -> PagedCache:
        dtype = torch.float8_e4m3fn if fp8 else self._dtype
        both = torch.empty(2, blocks * BLOCK_SIZE, kv_heads, head_size, dtype=dtype, device=self.device)
        return PagedCache(CacheMemory(both.unbind()), torch.ones(2, kv_heads))

    def view_cache(
        self, cache: PagedCache, group: int, groups: int, scales: Tensor | None = None
    ) -> PagedCache:
        return cache.view(group, groups, scales)

    def new_batch(self, rows: Sequence[Row]) -> DeviceBatch:
        return DeviceBatch(rows, self.device)

    def sequence(self, ops: Sequence[Op]) -> Op:
        return in_order(ops)

    def record(self, op: Op, most_rows: int, most_rank: int) -> Op:
        return op

    def embed(self, table: DenseWeight, out: Tensor, *, first: int, scale: float, site: int | None) -> Op:
        def run(batch: DeviceBatch) -> None:
            ids = batch.positions if site is None else batch.ids
            out[: batch.tokens] = look_up(ids, table, first, site, batch.users) * scale

        return run

    def norm(self, residual: Tensor, delta: Tensor | None, delta_scale: float, norm: Norm, out: Tensor) -> Op:
        norm = self._on_device(norm)

        def run(batch: DeviceBatch) -> None:
            x = residual[: batch.tokens]
            if delta is not None:
                x += delta_scale * delta[: batch.tokens]
            out[: batch.tokens] = normalize(x, x.shape[1], norm, batch.users)

        return run

    def norm_heads(self, x: Tensor, columns: range, head_size: int, norm: Norm) -> Op:
        norm = self._on_device(norm)

        def run(batch: DeviceBatch) -> None:
            own = x[: batch.tokens, columns.start : columns.stop]
            own.copy_(normalize(own, head_size, norm, batch.users))

        return run

    def add(self, x: Tensor, gate: Tensor | None, out: Tensor) -> Op:
        def run(batch: DeviceBatch) -> None:
            used = slice(batch.tokens)
            out[used] += x[used] if gate is None else x[used] * gate[used, :1].sigmoid()

        return run

    def linear(self, x: Tensor, weight: PlainWeight, out: Tensor) -> Op:
        def run(batch: DeviceBatch) -> None:
            out[: batch.tokens] = project(x[: batch.tokens], weight, batch.users)

        return run

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> Op:
        def run(batch: DeviceBatch) -> None:
            out[: batch.tokens] = activate(x[: batch.tokens], activation, gated=x.shape != out.shape)

        return run

    def turn(self, frequencies: Tensor, amplitude: float, out: Tensor) -> Op:
        def run(batch: DeviceBatch) -> None:
            lengths = torch.maximum(batch.prompt_lengths, batch.positions + 1).clamp(max=len(frequencies))
            angles = batch.positions[:, None].float() * frequencies[lengths - 1]
            out[: batch.tokens] = torch.cat([angles.cos(), angles.sin()], dim=1) * amplitude

        return run

    def rotate_and_cache(
        self, qkv: Tensor, angles: Tensor | None, cache: PagedCache, interleaved: bool = False
    ) -> Op:
        _, kv_heads, head_size = cache.keys.shape

        def run(batch: DeviceBatch) -> None:
            heads = qkv[: batch.tokens].view(batch.tokens, -1, head_size)
            if angles is not None:
                rotate(heads[:, :-kv_heads], angles[: batch.tokens], interleaved)
            rows = zip(batch.slots(cache), batch.rows, strict=True)
            slots = torch.cat([own[row.start :] for own, row in rows])
            keys, values = (heads[:, -2 * kv_heads :] / cache.scales.view(-1, 1)).chunk(2, dim=1)
            cache.keys[slots] = narrowed(keys, cache.keys.dtype)
            cache.values[slots] = narrowed(values, cache.values.dtype)

        return run

    def attention(self, qkv: Tensor, cache: PagedCache, heads: Heads, out: Tensor) -> Op:
        def run(batch: DeviceBatch) -> None:
            queries = qkv[: batch.tokens, : out.shape[1]].view(batch.tokens, heads.bounds[-1], -1)
            rows = zip(torch.split(queries, batch.lengths), batch.slots(cache), strict=True)
            out[: batch.tokens] = torch.cat(
                [attend(own, slots, cache, heads) for own, slots in rows]
            ).flatten(1)

        return run

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        top_k: int,
        gate_up: Sequence[PlainWeight],
        down: Sequence[PlainWeight],
        activation: Activation,
        out: Tensor,
        normalized: bool = True,
    ) -> Op:
        experts = list(zip(gate_up, down, strict=True))

        def run(batch: DeviceBatch) -> None:
            used = slice(batch.tokens)
            out[used] = mix_experts(
                x[used], scores[used], top_k, experts, activation, batch.users, normalized
            )

        return run

    def overwrite_logits(self, x: Tensor, adapter: PlainAdapter, logits: Tensor) -> None:
        if own := adapter.tensors.head:
            logits[:, own.ids] = x @ own.rows.float().T

    def keep_allowed(self, logits: Tensor, masks: Mapping[int, bytes]) -> None:
        for row, allowed in masks.items():
            sampling.keep_allowed(logits[row], allowed)

    def narrow(self, logits: Tensor, rows: Sequence[Narrowing]) -> None:
        for controls in rows:
            sampling.narrow(logits[controls.row], controls)

    def pick(self, logits: Tensor, quantiles: Sequence[float], keep_at: int | None = None) -> Picks:
        picks = [sampling.pick(logits[row], quantile) for row, quantile in enumerate(quantiles)]
        return lambda: picks

    def _on_device(self, norm: Norm) -> Norm:
        return replace(
            norm, weight=norm.weight.to(self.device, torch.float32, copy=True), bias=self._vector(norm.bias)
        )

    def _vector(self, vector: Tensor | None) -> Tensor | None:
        return None if vector is None else vector.to(self.device, torch.float32, copy=True)
