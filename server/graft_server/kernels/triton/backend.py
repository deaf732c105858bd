"""Binds the Triton kernels to weights and buffers. In place of a disabled one it binds the next best."""

import logging
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import Tensor

from graft_common.errors import RefusalError
from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import (
    Activation,
    AdapterTensors,
    AttentionConfig,
    BackendOp,
    ClampedSwiglu,
    ColumnRun,
    LogitsFilter,
    NormWeights,
    PendingSamples,
    RoutingConfig,
    ScanConfig,
)
from graft_server.kernels.quantized import Quantized
from graft_server.kernels.reference import ReferenceKernels, in_order
from graft_server.kernels.reference.attention import PagedCache
from graft_server.kernels.reference.backend import Op as ReferenceOp
from graft_server.kernels.reference.backend import copy_columns
from graft_server.kernels.reference.linear import DenseWeight
from graft_server.kernels.triton.adapter import FlatAdapter
from graft_server.kernels.triton.batch import SharedState, TritonBatch
from graft_server.kernels.triton.graphs import CudaGraphRunner
from graft_server.kernels.triton.interpreter import patch_interpreter
from graft_server.kernels.triton.kernel_names import KernelName
from graft_server.kernels.triton.linear import Linear
from graft_server.kernels.triton.moe.experts import ExpertMatmuls, Experts, GroupedMatmuls
from graft_server.kernels.triton.moe.router import Router
from graft_server.kernels.triton.ops import pointwise
from graft_server.kernels.triton.ops.attention import Attention
from graft_server.kernels.triton.ops.recurrent import Scan, causal_conv1d
from graft_server.kernels.triton.ops.rope import rope, rope_and_cache
from graft_server.kernels.triton.ops.routing import to_every_expert
from graft_server.kernels.triton.sampler import DeviceSampler
from graft_server.kernels.triton.tables import POSITION, PROMPT_LENGTH
from graft_server.kernels.triton.tiles import Tiles
from graft_server.kernels.triton.weights import DeviceWeight, dense_rows, pack, stack

Op: TypeAlias = BackendOp[TritonBatch]

logger = logging.getLogger(__name__)


class TritonKernels:
    name = "triton"
    is_async = True

    def __init__(
        self, device: torch.device, tiles: Tiles, disabled: Set[KernelName], moe_kernel: str = "grouped"
    ) -> None:
        self.device = device
        self.activation_dtypes = tiles.activation_dtypes
        self._tiles, self._disabled, self._moe_kernel = tiles, disabled, moe_kernel
        self._shared, self._linear = SharedState(device, tiles), Linear(tiles, disabled)
        self._reference = ReferenceKernels(device, tiles.dtype)
        self._sampler = DeviceSampler(self._shared, self._reference if "sampling" in disabled else None)
        self._side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._expert_modules = 0
        # Until an op is bound that waits for the device.
        self._can_capture = True
        if device.type == "cpu":
            patch_interpreter()

    def pack_weight(
        self, slices: Sequence[Tensor | Quantized], bias: Tensor | None, module_id: int
    ) -> DeviceWeight:
        return pack(slices, bias, module_id, self._tiles.dtype, self.device)

    def pack_adapter(self, tensors: AdapterTensors) -> FlatAdapter:
        return FlatAdapter(tensors, self._tiles.dtype, pinned=self.device.type == "cuda")

    def upload_adapter(self, adapter: FlatAdapter) -> FlatAdapter:
        return adapter.on(self.device, self._side_stream)

    def new_cache(self, blocks: int, kv_heads: int, head_size: int, fp8: bool = False) -> PagedCache:
        return self._reference.new_cache(blocks, kv_heads, head_size, fp8)

    def view_cache(
        self,
        cache: PagedCache,
        group: int,
        scales: Tensor | None = None,
        shape: tuple[int, int] | None = None,
    ) -> PagedCache:
        self._shared.cache_groups = max(self._shared.cache_groups, group + 1)
        return cache.view(group, scales, shape)

    def resize_cache(self, cache: PagedCache, blocks: int) -> None:
        cache.resize(blocks)

    def prepare_batch(self, batch: ForwardBatch[FlatAdapter]) -> TritonBatch:
        return TritonBatch(batch, self._shared)

    def sequence(self, ops: Sequence[Op]) -> Op:
        return in_order(ops)

    def capture_graph(self, op: Op, max_rows: int, max_rank: int) -> Op:
        if not self._can_capture:
            logger.warning(
                "Steps run without CUDA graphs, since one of the model's ops has fallen back to torch."
            )
            return op
        return CudaGraphRunner(op, self._shared, max_rows, max_rank, self._expert_modules)

    def embed(
        self,
        table: DeviceWeight,
        out: Tensor,
        *,
        first: int,
        scale: float,
        module_id: int | None,
        by_position: bool = False,
    ) -> Op:
        rows = dense_rows(table, self._tiles.dtype)
        if "embedding" in self._disabled:
            whole = DenseWeight(rows, None, table.widths, table.module_id)
            return self._fall_back(
                self._reference.embed(
                    whole, out, first=first, scale=scale, module_id=module_id, by_position=by_position
                )
            )
        return lambda batch: pointwise.embed(
            rows, _used(out, batch), first, scale, module_id, by_position, batch
        )

    def norm(
        self, residual: Tensor, delta: Tensor | None, delta_scale: float, norm: NormWeights, out: Tensor
    ) -> Op:
        if "norm" in self._disabled:
            return self._fall_back(self._reference.norm(residual, delta, delta_scale, norm, out))
        norm, added = self._on_device(norm), None if delta is None else pointwise.Added(delta, delta_scale)
        return lambda batch: pointwise.normalize(
            _used(residual, batch), added, norm, out, out.shape[1], batch
        )

    def qk_norm(self, x: Tensor, columns: range, head_size: int, norm: NormWeights) -> Op:
        if "norm" in self._disabled:
            return self._fall_back(self._reference.qk_norm(x, columns, head_size, norm))
        norm, heads = self._on_device(norm), x[:, columns.start : columns.stop]
        return lambda batch: pointwise.normalize(_used(heads, batch), None, norm, heads, head_size, batch)

    def linear(self, x: Tensor, weight: DeviceWeight, out: Tensor) -> Op:
        self._can_capture &= self._linear.can_capture(weight, grouped=False)

        def run(batch: TritonBatch) -> None:
            inputs, outputs = _used(x, batch), _used(out, batch)
            self._linear.matmul(inputs, weight, outputs)
            self._linear.add_lora(inputs, weight, outputs, batch, None)

        return run

    def linear_per_head(self, x: Tensor, weights: Sequence[DeviceWeight], out: Tensor) -> Op:
        heads = self._stack(weights)

        def run(batch: TritonBatch) -> None:
            routing = to_every_expert(batch.tables, heads.experts)
            inputs, outputs = (_used(each, batch).view(len(routing.experts), -1) for each in (x, out))
            self._linear.grouped_matmul(inputs, heads, outputs, routing, batch)
            self._linear.add_lora(inputs, heads, outputs, batch, routing)

        return run

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> Op:
        if "activation" in self._disabled:
            return self._fall_back(self._reference.activate(x, activation, out))
        return lambda batch: pointwise.activate(_used(x, batch), activation, _used(out, batch), self._tiles)

    def add(self, x: Tensor, gate: Tensor | None, out: Tensor, scale: float = 1) -> Op:
        def run(batch: TritonBatch) -> None:
            if gate is None:
                _used(out, batch).add_(_used(x, batch))
            else:
                _used(out, batch).addcmul_(_used(x, batch), _used(gate, batch)[:, :1].sigmoid())
            if scale != 1:
                _used(out, batch).mul_(scale)

        return run

    def copy_columns(self, x: Tensor, runs: Sequence[ColumnRun], out: Tensor) -> Op:
        return copy_columns(x, runs, out)

    def gate(self, gate: Tensor, activation: Activation, x: Tensor, out: Tensor) -> Op:
        if "activation" in self._disabled:
            return self._fall_back(self._reference.gate(gate, activation, x, out))
        return lambda batch: pointwise.gate(gate, activation, x, _used(out, batch), self._tiles)

    def scale_by_position(self, x: Tensor, beta: float, period: int) -> Op:
        def run(batch: TritonBatch) -> None:
            positions = batch.tables.tokens[:, POSITION.value, None]
            _used(x, batch).mul_(1 + beta * (positions // period).log1p())

        return run

    def rope_cos_sin(self, inv_freq: Tensor, attention_scaling: float, out: Tensor) -> Op:
        inv_freq = inv_freq.to(self.device)

        def run(batch: TritonBatch) -> None:
            tokens = batch.tables.tokens
            positions = tokens[:, POSITION.value]
            last = torch.maximum(tokens[:, PROMPT_LENGTH.value] - 1, positions).clamp(max=len(inv_freq) - 1)
            theta = positions[:, None] * inv_freq[last]
            torch.mul(torch.cat([theta.cos(), theta.sin()], dim=1), attention_scaling, out=_used(out, batch))

        return run

    def rope(self, queries: Tensor, cos_sin: Tensor, head_size: int) -> Op:
        if "rope" in self._disabled:
            return self._fall_back(self._reference.rope(queries, cos_sin, head_size))
        return lambda batch: rope(_used(queries, batch), cos_sin, head_size, batch)

    def rope_and_cache(
        self, qkv: Tensor, cos_sin: Tensor | None, cache: PagedCache, interleaved: bool = False
    ) -> Op:
        if "rope" in self._disabled:
            return self._fall_back(self._reference.rope_and_cache(qkv, cos_sin, cache, interleaved))

        def run(batch: TritonBatch) -> None:
            if not batch.has_its_blocks:
                raise ValueError("a row's blocks are missing")
            rope_and_cache(_used(qkv, batch), cos_sin, cache, interleaved, batch)

        return run

    def attention(self, qkv: Tensor, cache: PagedCache, config: AttentionConfig, out: Tensor) -> Op:
        has_no_kernel = {"decode_attention", "prefill_attention"} <= self._disabled
        # Its windows only look back.
        has_no_kernel |= bool(config.sliding_window) and not config.causal
        if has_no_kernel or cache.keys.shape[2] > self._tiles.max_head_size:
            return self._fall_back(self._reference.attention(qkv, cache, config, out))
        attention = Attention(qkv, cache, config, out, self._tiles, self._disabled)
        self._shared.span_tokens = min(self._shared.span_tokens, attention.span_tokens)
        return attention

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, bias: Tensor, activation: Activation, state: Tensor, out: Tensor
    ) -> Op:
        if "convolution" in self._disabled:
            return self._fall_back(self._reference.causal_conv1d(x, weight, bias, activation, state, out))
        self._shared.has_recurrent_layers = True
        weight, bias = weight.contiguous().to(self.device, copy=True), bias.to(self.device, copy=True)
        return lambda batch: causal_conv1d(_used(x, batch), weight, bias, activation, state, out, batch)

    def gated_delta_rule(
        self, qkv: Tensor, dt: Tensor, beta: Tensor, config: ScanConfig, state: Tensor, out: Tensor
    ) -> Op:
        if "scan" in self._disabled:
            return self._fall_back(self._reference.gated_delta_rule(qkv, dt, beta, config, state, out))
        self._shared.has_recurrent_layers = True
        return Scan(
            qkv, dt, beta, config, state, out, Scan.head_table(config, [0] * dt.shape[1], self.device)
        )

    def mamba2_scan(
        self, qkv: Tensor, dt: Tensor, skip: Sequence[float], config: ScanConfig, state: Tensor, out: Tensor
    ) -> Op:
        if "scan" in self._disabled:
            return self._fall_back(self._reference.mamba2_scan(qkv, dt, skip, config, state, out))
        self._shared.has_recurrent_layers = True
        return Scan(qkv, dt, None, config, state, out, Scan.head_table(config, list(skip), self.device))

    def fused_moe(
        self,
        x: Tensor,
        scores: Tensor,
        routing: RoutingConfig,
        gate_up: Sequence[DeviceWeight],
        down: Sequence[DeviceWeight],
        activation: Activation | ClampedSwiglu,
        out: Tensor,
    ) -> Op:
        ups, downs = self._stack(gate_up), self._stack(down)
        router = Router(routing, self.device, has_kernel="routing" not in self._disabled)
        matmuls = self._expert_matmuls(ups, downs, len(x) * routing.top_k)
        experts = Experts(ups, downs, matmuls, activation, self._linear)
        return lambda batch: experts.mix(
            _used(x, batch), router(_used(scores, batch), batch), _used(out, batch), batch
        )

    def overwrite_logits(self, x: Tensor, adapter: FlatAdapter, logits: Tensor) -> None:
        if own := adapter.head_rows():
            ids, rows = (each.to(self.device) for each in own)
            columns = logits.new_empty(len(x), len(ids))
            self._linear.dense_matmul(x, rows, columns)
            logits.index_copy_(1, ids, columns)

    def apply_token_bitmask(self, logits: Tensor, masks: Mapping[int, bytes]) -> None:
        self._sampler.apply_token_bitmask(logits, masks)

    def filter_logits(self, logits: Tensor, rows: Sequence[LogitsFilter]) -> None:
        self._sampler.filter_logits(logits, rows)

    def sample(
        self, logits: Tensor, quantiles: Sequence[float], keep_at: int | None = None
    ) -> PendingSamples:
        return self._sampler.sample(logits, quantiles, keep_at)

    def _fall_back(self, op: ReferenceOp) -> Op:
        self._can_capture = False
        return lambda batch: op(batch.reference)

    def _stack(self, weights: Sequence[DeviceWeight]) -> DeviceWeight:
        stacked = stack(weights)
        self._expert_modules |= stacked.module_mask
        self._can_capture &= self._linear.can_capture(stacked, grouped=True)
        return stacked

    def _expert_matmuls(self, gate_up: DeviceWeight, down: DeviceWeight, max_pairs: int) -> ExpertMatmuls:
        if self._moe_kernel == "grouped":
            return GroupedMatmuls(gate_up, down, self._linear)
        try:
            from graft_server.kernels.triton.moe.block_sparse import BlockSparseMatmuls
        except ImportError:
            raise RefusalError("--moe-kernel stk needs a package: pip install stanford-stk") from None
        return BlockSparseMatmuls(gate_up, down, max_pairs)

    def _on_device(self, norm: NormWeights) -> NormWeights:
        bias = None if norm.bias is None else norm.bias.to(self.device, torch.float32, copy=True)
        return replace(norm, weight=norm.weight.to(self.device, torch.float32, copy=True), bias=bias)


def _used(buffer: Tensor, batch: TritonBatch) -> Tensor:
    if batch.num_tokens > len(buffer):
        raise ValueError("the step has more tokens than its buffers")
    return buffer[: batch.num_tokens]
