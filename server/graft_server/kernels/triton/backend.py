"""Binds the Triton kernels to weights and buffers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from graft_common.errors import RefusalError
from graft_server.kernels.interface import Activation, AdapterTensors, Heads, Narrowing, Norm, Op, Picks, Row
from graft_server.kernels.quantized import Quantized
from graft_server.kernels.reference import ReferenceKernels, in_order
from graft_server.kernels.reference.attention import PagedCache
from graft_server.kernels.transfer import download, upload
from graft_server.kernels.triton.adapter import FlatAdapter
from graft_server.kernels.triton.batch import POSITION, PROMPT_LENGTH, Device, StepBatch
from graft_server.kernels.triton.graphs import Graphs
from graft_server.kernels.triton.interpreter import mend_interpreter
from graft_server.kernels.triton.moe.experts import Experts, Grouped, Products
from graft_server.kernels.triton.ops import pointwise, sampling
from graft_server.kernels.triton.ops.attention import Attention
from graft_server.kernels.triton.ops.lora import add_updates
from graft_server.kernels.triton.ops.matmul import library_product, multiply
from graft_server.kernels.triton.ops.rope import rotate_and_cache
from graft_server.kernels.triton.ops.routing import route
from graft_server.kernels.triton.tiles import Tiles
from graft_server.kernels.triton.weights import DeviceWeight, pack, stack


class TritonKernels:
    name = "triton"
    runs_ahead = True

    def __init__(self, device: torch.device, tiles: Tiles, moe_kernel: str = "grouped") -> None:
        self.device = device
        self._tiles = tiles
        self._moe_kernel = moe_kernel
        self._shared = Device(device, tiles, torch.empty(0, dtype=torch.int64, device=device))
        self._side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._expert_sites = 0
        if device.type == "cpu":
            mend_interpreter()

    def pack_weight(
        self, slices: Sequence[Tensor | Quantized], bias: Tensor | None, site: int
    ) -> DeviceWeight:
        return pack(slices, bias, site, self._tiles.dtype, self.device)

    def pack_adapter(self, tensors: AdapterTensors) -> FlatAdapter:
        return FlatAdapter(tensors, self._tiles.dtype, pinned=self.device.type == "cuda")

    def upload_adapter(self, adapter: FlatAdapter) -> FlatAdapter:
        return adapter.on(self.device, self._side_stream)

    def new_cache(self, blocks: int, kv_heads: int, head_size: int, fp8: bool = False) -> PagedCache:
        if head_size > 256:
            raise RefusalError(
                "The triton back end takes heads of up to 256 features. Use --kernels reference."
            )
        return ReferenceKernels(self.device, self._tiles.dtype).new_cache(blocks, kv_heads, head_size, fp8)

    def view_cache(
        self, cache: PagedCache, group: int, groups: int, scales: Tensor | None = None
    ) -> PagedCache:
        self._shared.cache_groups = groups
        return cache.view(group, groups, scales)

    def new_batch(self, rows: Sequence[Row]) -> StepBatch:
        return StepBatch(rows, self._shared)

    def sequence(self, ops: Sequence[Op]) -> Op:
        return in_order(ops)

    def record(self, op: Op, most_rows: int, most_rank: int) -> Op:
        return Graphs(op, self._shared, most_rows, most_rank, self._expert_sites)

    def embed(self, table: DeviceWeight, out: Tensor, *, first: int, scale: float, site: int | None) -> Op:
        (part,) = table.parts
        assert part.kind == "dense"
        return lambda batch: pointwise.embed(part.values[0], _used(out, batch), first, scale, site, batch)

    def norm(self, residual: Tensor, delta: Tensor | None, delta_scale: float, norm: Norm, out: Tensor) -> Op:
        norm, added = self._on_device(norm), None if delta is None else pointwise.Added(delta, delta_scale)
        return lambda batch: pointwise.normalize(
            _used(residual, batch), added, norm, out, out.shape[1], batch
        )

    def norm_heads(self, x: Tensor, columns: range, head_size: int, norm: Norm) -> Op:
        norm, heads = self._on_device(norm), x[:, columns.start : columns.stop]
        return lambda batch: pointwise.normalize(_used(heads, batch), None, norm, heads, head_size, batch)

    def linear(self, x: Tensor, weight: DeviceWeight, out: Tensor) -> Op:
        def run(batch: StepBatch) -> None:
            inputs, outputs = _used(x, batch), _used(out, batch)
            multiply(inputs, weight, outputs, None, self._tiles)
            add_updates(inputs, weight, outputs, batch, None)

        return run

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> Op:
        return lambda batch: pointwise.activate(_used(x, batch), activation, _used(out, batch), self._tiles)

    def add(self, x: Tensor, gate: Tensor | None, out: Tensor) -> Op:
        def run(batch: StepBatch) -> None:
            if gate is None:
                _used(out, batch).add_(_used(x, batch))
            else:
                _used(out, batch).addcmul_(_used(x, batch), _used(gate, batch)[:, :1].sigmoid())

        return run

    def turn(self, frequencies: Tensor, amplitude: float, out: Tensor) -> Op:
        frequencies = frequencies.to(self.device)

        def run(batch: StepBatch) -> None:
            tokens = batch.tables.tokens
            positions = tokens[:, POSITION.value]
            last = torch.maximum(tokens[:, PROMPT_LENGTH.value] - 1, positions).clamp(
                max=len(frequencies) - 1
            )
            turns = positions[:, None] * frequencies[last]
            torch.mul(torch.cat([turns.cos(), turns.sin()], dim=1), amplitude, out=_used(out, batch))

        return run

    def rotate_and_cache(
        self, qkv: Tensor, angles: Tensor | None, cache: PagedCache, interleaved: bool = False
    ) -> Op:
        def run(batch: StepBatch) -> None:
            if not batch.has_its_blocks:
                raise ValueError("a row's blocks are missing")
            rotate_and_cache(_used(qkv, batch), angles, cache, interleaved, batch)

        return run

    def attention(self, qkv: Tensor, cache: PagedCache, heads: Heads, out: Tensor) -> Op:
        return Attention.bind(qkv, cache, heads, out)

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        top_k: int,
        gate_up: Sequence[DeviceWeight],
        down: Sequence[DeviceWeight],
        activation: Activation,
        out: Tensor,
        normalized: bool = True,
    ) -> Op:
        ups, downs = stack(gate_up), stack(down)
        self._expert_sites |= ups.sites | downs.sites
        experts = Experts(ups, downs, self._products(ups, downs, len(x) * top_k), activation)

        def run(batch: StepBatch) -> None:
            routing = route(_used(scores, batch), batch.tables.tokens, top_k, normalized, self._tiles)
            experts.mix(_used(x, batch), routing, _used(out, batch), batch)

        return run

    def overwrite_logits(self, x: Tensor, adapter: FlatAdapter, logits: Tensor) -> None:
        if own := adapter.head_rows():
            ids, rows = own
            columns = x.new_empty(len(x), len(ids))
            library_product(x, rows, columns)
            logits.index_copy_(1, ids, columns)

    def keep_allowed(self, logits: Tensor, masks: Mapping[int, bytes]) -> None:
        sampling.keep_allowed(logits, masks)

    def narrow(self, logits: Tensor, rows: Sequence[Narrowing]) -> None:
        sampling.narrow(logits, rows)

    def pick(self, logits: Tensor, quantiles: Sequence[float], keep_at: int | None = None) -> Picks:
        picks = sampling.pick(logits, upload(torch.tensor(quantiles, dtype=torch.float32), self.device))
        if keep_at is not None:
            self._shared.picked = torch.cat([self._shared.picked[:keep_at], picks[:, 0].long()])
        values = download(picks)
        return lambda: [(int(token), logit, top + rest) for token, logit, top, rest in values()]

    def _products(self, gate_up: DeviceWeight, down: DeviceWeight, most_pairs: int) -> Products:
        if self._moe_kernel == "grouped":
            return Grouped(gate_up, down, self._tiles)
        try:
            from graft_server.kernels.triton.moe.block_sparse import BlockSparse
        except ImportError:
            raise RefusalError("--moe-kernel stk needs a package: pip install stanford-stk") from None
        return BlockSparse(gate_up, down, most_pairs)

    def _on_device(self, norm: Norm) -> Norm:
        bias = None if norm.bias is None else norm.bias.to(self.device, torch.float32, copy=True)
        return replace(norm, weight=norm.weight.to(self.device, torch.float32, copy=True), bias=bias)


def _used(buffer: Tensor, batch: StepBatch) -> Tensor:
    if batch.tokens > len(buffer):
        raise ValueError("the step has more tokens than its buffers")
    return buffer[: batch.tokens]
