"""Hands tensors to the C++ kernels, once, and joins their ops into native programs."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from itertools import groupby
from typing import TypeAlias

import torch
from torch import Tensor

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.cpu.native import Adapter, Batch, Cache, Engine, Linear, Program
from graft_server.kernels.interface import (
    Activation,
    ActivationDtypes,
    AdapterTensors,
    AttentionConfig,
    BackendOp,
    ClampedSwiglu,
    ColumnRun,
    LogitsFilter,
    LoraWeights,
    NormWeights,
    PendingSamples,
    RoutingConfig,
    ScanConfig,
)
from graft_server.kernels.quantized import CODE_VALUES, Quantized
from graft_server.kernels.reference import in_order, sampling

Op: TypeAlias = BackendOp[Batch]


@dataclass(frozen=True)
class NativeOp:
    """Runs without the GIL, so an adapter can load meanwhile and neither waits for the other."""

    engine: Engine
    program: Program

    def __call__(self, batch: Batch) -> None:
        self.program.run(self.engine, batch)


class CpuKernels:
    device = torch.device("cpu")
    is_async = False
    activation_dtypes = ActivationDtypes()

    def __init__(self, variant: str, dtype: torch.dtype, threads: int) -> None:
        self.name = f"cpu-{variant}"
        self._dtype = dtype
        # More would take too much from the steps that run meanwhile.
        self._packing_threads = min(threads, 2)
        self._native = importlib.import_module(f"{__package__}._{variant}")
        self._engine: Engine = self._native.Engine(threads, dtype == torch.bfloat16)

    def pack_weight(
        self, slices: Sequence[Tensor | Quantized], bias: Tensor | None, module_id: int
    ) -> Linear:
        packed: Linear = self._native.Linear(
            self._engine, list(map(self._source, slices)), _numbers(bias), module_id
        )
        return packed

    def pack_adapter(self, tensors: AdapterTensors) -> Adapter:
        loras = [(module_id, *_stack(slices)) for module_id, slices in tensors.loras.items()]
        tables = [each and (each.ids, each.rows.contiguous()) for each in (tensors.embedding, tensors.head)]
        packed: Adapter = self._native.Adapter(loras, *tables, self._packing_threads)
        return packed

    def upload_adapter(self, adapter: Adapter) -> Adapter:
        return adapter

    def new_cache(self, blocks: int, kv_heads: int, head_size: int, fp8: bool = False) -> Cache:
        element = self._native.Type["float8" if fp8 else str(self._dtype).removeprefix("torch.")]
        cache: Cache = self._native.Cache(element, blocks, kv_heads, head_size)
        return cache

    def view_cache(
        self, cache: Cache, group: int, scales: Tensor | None = None, shape: tuple[int, int] | None = None
    ) -> Cache:
        view = cache.view(group, shape)
        if scales is not None:
            view.set_scales(*scales.tolist())
        return view

    def resize_cache(self, cache: Cache, blocks: int) -> None:
        raise NotImplementedError("The native kernels' caches keep the size that they were loaded with.")

    def prepare_batch(self, batch: ForwardBatch[Adapter]) -> Batch:
        prepared: Batch = self._native.Batch(batch)
        return prepared

    def sequence(self, ops: Sequence[Op]) -> Op:
        joined: list[Op] = []
        for is_native, run in groupby(ops, key=lambda op: isinstance(op, NativeOp)):
            if not is_native:
                joined += run
                continue
            program = self._native.Program()
            for op in run:
                assert isinstance(op, NativeOp)
                program.extend(op.program)
            joined.append(NativeOp(self._engine, program))
        return joined[0] if len(joined) == 1 else in_order(joined)

    def capture_graph(self, op: Op, max_rows: int, max_rank: int) -> Op:
        return op

    def embed(
        self,
        table: Linear,
        out: Tensor,
        *,
        first: int,
        scale: float,
        module_id: int | None,
        by_position: bool = False,
    ) -> Op:
        return self._bind("embed", table, first, module_id, by_position, scale, out)

    def norm(
        self, residual: Tensor, delta: Tensor | None, delta_scale: float, norm: NormWeights, out: Tensor
    ) -> Op:
        weight, bias = _numbers(norm.weight), _numbers(norm.bias)
        return self._bind(
            "norm",
            residual,
            delta,
            delta_scale,
            weight,
            bias,
            norm.epsilon,
            norm.centered,
            norm.module_id,
            out,
        )

    def qk_norm(self, x: Tensor, columns: range, head_size: int, norm: NormWeights) -> Op:
        parameters = _numbers(norm.weight), _numbers(norm.bias), norm.epsilon, norm.centered, norm.module_id
        return self._bind("qk_norm", x, columns.start, len(columns), head_size, *parameters)

    def add(self, x: Tensor, gate: Tensor | None, out: Tensor, scale: float = 1) -> Op:
        return self._bind("add", x, gate, out, scale)

    def copy_columns(self, x: Tensor, runs: Sequence[ColumnRun], out: Tensor) -> Op:
        return self._bind("copy_columns", x, runs, out)

    def gate(self, gate: Tensor, activation: Activation, x: Tensor, out: Tensor) -> Op:
        return self._bind("gate", gate, self._native.Activation[activation], x, out)

    def scale_by_position(self, x: Tensor, beta: float, period: int) -> Op:
        return self._bind("scale_by_position", x, beta, period)

    def linear(self, x: Tensor, weight: Linear, out: Tensor) -> Op:
        return self._bind("linear", x, weight, out)

    def linear_per_head(self, x: Tensor, weights: Sequence[Linear], out: Tensor) -> Op:
        return self._bind("linear_per_head", x, weights, out)

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> Op:
        return self._bind("activate", x, self._native.Activation[activation], out)

    def rope_cos_sin(self, inv_freq: Tensor, attention_scaling: float, out: Tensor) -> Op:
        return self._bind("rope_cos_sin", inv_freq, attention_scaling, out)

    def rope(self, queries: Tensor, cos_sin: Tensor, head_size: int) -> Op:
        return self._bind("rope", queries, cos_sin, head_size)

    def rope_and_cache(
        self, qkv: Tensor, cos_sin: Tensor | None, cache: Cache, interleaved: bool = False
    ) -> Op:
        return self._bind("rope_and_cache", qkv, cos_sin, cache, interleaved)

    def attention(self, qkv: Tensor, cache: Cache, config: AttentionConfig, out: Tensor) -> Op:
        return self._bind(
            "attention",
            qkv,
            cache,
            config.head_bounds,
            config.scale,
            config.sliding_window or 0,
            config.causal,
            config.soft_cap or 0,
            config.sinks,
            out,
        )

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, bias: Tensor, activation: Activation, state: Tensor, out: Tensor
    ) -> Op:
        taps, kind = _numbers(weight.flatten()), self._native.Activation[activation]
        return self._bind("causal_conv1d", x, taps, _numbers(bias), kind, state, out)

    def gated_delta_rule(
        self, qkv: Tensor, dt: Tensor, beta: Tensor, config: ScanConfig, state: Tensor, out: Tensor
    ) -> Op:
        return self._bind(
            "gated_delta_rule", qkv, dt, beta, self._native.ScanConfig(*astuple(config)), state, out
        )

    def mamba2_scan(
        self, qkv: Tensor, dt: Tensor, skip: Sequence[float], config: ScanConfig, state: Tensor, out: Tensor
    ) -> Op:
        return self._bind("mamba2_scan", qkv, dt, skip, self._native.ScanConfig(*astuple(config)), state, out)

    def fused_moe(
        self,
        x: Tensor,
        scores: Tensor,
        routing: RoutingConfig,
        gate_up: Sequence[Linear],
        down: Sequence[Linear],
        activation: Activation | ClampedSwiglu,
        out: Tensor,
    ) -> Op:
        kind = activation if isinstance(activation, ClampedSwiglu) else self._native.Activation[activation]
        config = self._native.RoutingConfig(*astuple(routing))
        return self._bind("fused_moe", x, scores, config, gate_up, down, kind, out)

    def overwrite_logits(self, x: Tensor, adapter: Adapter, logits: Tensor) -> None:
        self._native.overwrite_logits(
            self._engine, self._native.Buffer(x), adapter, self._native.Buffer(logits)
        )

    def apply_token_bitmask(self, logits: Tensor, masks: Mapping[int, bytes]) -> None:
        for row, token_bitmask in masks.items():
            sampling.apply_token_bitmask(logits[row], token_bitmask)

    def filter_logits(self, logits: Tensor, rows: Sequence[LogitsFilter]) -> None:
        self._native.filter_logits(self._engine, self._native.Buffer(logits), rows)

    def sample(
        self, logits: Tensor, quantiles: Sequence[float], keep_at: int | None = None
    ) -> PendingSamples:
        samples = self._native.sample(self._engine, self._native.Buffer(logits), quantiles)
        return lambda: samples

    def _source(self, matrix: Tensor | Quantized) -> object:
        if isinstance(matrix, Tensor):
            # The kernels widen 16 bits exactly, so float32 need not double a 16-bit checkpoint.
            is_exact = self._dtype == torch.float32 and matrix.itemsize == 2
            return (matrix if is_exact else matrix.to(self._dtype)).contiguous()
        table = "table" if self._dtype == torch.float32 else "rough_table"
        code = self._native.QuantType[table if matrix.kind in ("nf4", "fp4", "mxfp4") else matrix.kind]
        zeros = (
            None if matrix.zeros is None else matrix.zeros.flatten().view(torch.uint8).view(len(matrix), -1)
        )
        multipliers = None if matrix.multipliers is None else matrix.multipliers.flatten(1)
        tensors = matrix.codes.contiguous(), matrix.scales.contiguous(), zeros, matrix.mins, multipliers
        lists = _numbers(matrix.order), _numbers(CODE_VALUES[matrix.kind])
        return self._native.QuantizedSource(
            code, *tensors, matrix.inputs, *lists, self._dtype == torch.bfloat16
        )

    def _bind(self, kernel: str, *arguments: object) -> Op:
        native = [self._native.Buffer(each) if isinstance(each, Tensor) else each for each in arguments]
        return NativeOp(self._engine, getattr(self._native, kernel)(*native))


def _numbers(vector: Tensor | None) -> list[float]:
    return [] if vector is None else vector.tolist()


def _stack(slices: Sequence[LoraWeights | None]) -> tuple[Tensor, list[object]]:
    """Stacks the slices' A matrices, taking one that several share only once."""
    stacked: list[Tensor] = []
    first_ranks: dict[int, int] = {}
    expansions: list[object] = []
    for lora in slices:
        if lora is None:
            expansions.append(None)
            continue
        if id(lora.a) not in first_ranks:
            first_ranks[id(lora.a)] = sum(map(len, stacked))
            stacked.append(lora.a)
        gain, shift = _numbers(lora.gain), _numbers(lora.shift)
        expansions.append((lora.b.contiguous(), first_ranks[id(lora.a)], lora.scale, gain, shift))
    return (stacked[0].contiguous() if len(stacked) == 1 else torch.cat(stacked)), expansions
