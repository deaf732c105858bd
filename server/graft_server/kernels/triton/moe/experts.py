"""A dropless mixture of experts: route, multiply in groups, and add up each token's results."""

from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from graft_server.kernels.interface import Activation, ClampedSwiglu
from graft_server.kernels.reference import linear as reference
from graft_server.kernels.reference.moe import clamped_swiglu
from graft_server.kernels.triton.batch import TritonBatch
from graft_server.kernels.triton.linear import Linear
from graft_server.kernels.triton.ops import pointwise
from graft_server.kernels.triton.ops.routing import Routing, combine
from graft_server.kernels.triton.weights import DeviceWeight


class ExpertMatmuls(Protocol):
    """Both write a row for each pair."""

    def up(self, x: Tensor, out: Tensor, routing: Routing, batch: TritonBatch) -> None: ...

    def down(self, x: Tensor, out: Tensor, routing: Routing, batch: TritonBatch) -> None: ...


class GroupedMatmuls:
    def __init__(self, gate_up: DeviceWeight, down: DeviceWeight, linear: Linear) -> None:
        self._gate_up, self._down, self._linear = gate_up, down, linear

    def up(self, x: Tensor, out: Tensor, routing: Routing, batch: TritonBatch) -> None:
        self._linear.grouped_matmul(x, self._gate_up, out, routing, batch)

    def down(self, x: Tensor, out: Tensor, routing: Routing, batch: TritonBatch) -> None:
        self._linear.grouped_matmul(x, self._down, out, routing, batch)


class Experts:
    def __init__(
        self,
        gate_up: DeviceWeight,
        down: DeviceWeight,
        matmuls: ExpertMatmuls,
        activation: Activation | ClampedSwiglu,
        linear: Linear,
    ) -> None:
        # `matmuls` may hold the matrices in a layout of its own, and LoRA needs none.
        self._gate_up, self._down = replace(gate_up, parts=[]), replace(down, parts=[])
        self._matmuls, self._activation, self._linear = matmuls, activation, linear
        self._for_grouped_mm = None
        may_use_torch = isinstance(matmuls, GroupedMatmuls) and "grouped_mm" not in linear.disabled
        if may_use_torch and _suits_grouped_mm(gate_up) and _suits_grouped_mm(down):
            self._for_grouped_mm = gate_up.parts[0].values.mT, down.parts[0].values.mT

    def mix(self, x: Tensor, routing: Routing, out: Tensor, batch: TritonBatch) -> None:
        tiles = self._linear.tiles
        has_lora = batch.module_mask & (self._gate_up.module_mask | self._down.module_mask)
        has_many_rows = len(routing.shares) >= tiles.tuning.min_grouped_mm_rows * self._down.experts
        if self._for_grouped_mm and has_many_rows and not has_lora:
            results = self._through_grouped_mm(x, routing, *self._for_grouped_mm)
        else:
            results = self._through_matmuls(x, routing, out.shape[1], batch)
        if "routing" in self._linear.disabled:
            out.copy_((results * routing.shares[:, None]).view(len(out), routing.top_k, -1).sum(1))
        else:
            combine(results, routing, out, tiles)

    def _through_matmuls(self, x: Tensor, routing: Routing, outputs: int, batch: TritonBatch) -> Tensor:
        pairs, dtype = len(routing.shares), self._linear.tiles.activation_dtypes.outputs
        gates = x.new_empty((pairs, sum(self._gate_up.widths)), dtype=dtype)
        self._matmuls.up(x, gates, routing, batch)
        self._linear.add_lora(x, self._gate_up, gates, batch, routing)
        activated, results = self._activate(gates), gates.new_empty(pairs, outputs)
        self._matmuls.down(activated, results, routing, batch)
        self._linear.add_lora(activated, self._down, results, batch, routing)
        return results

    def _through_grouped_mm(self, x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor) -> Tensor:
        """The rows stay sorted by expert from the first matmul to the second."""
        experts, pairs = routing.experts.sort(stable=True)
        every_expert = torch.arange(len(down), dtype=experts.dtype, device=x.device)
        ends = torch.searchsorted(experts, every_expert, right=True, out_int32=True)
        gates = torch._grouped_mm(x.to(down.dtype).index_select(0, pairs // routing.top_k), gate_up, ends)
        results = torch._grouped_mm(self._activate(gates), down, ends)
        return torch.empty_like(results).index_copy_(0, pairs, results)

    def _activate(self, gates: Tensor) -> Tensor:
        tiles, activation = self._linear.tiles, self._activation
        if "activation" in self._linear.disabled:
            if isinstance(activation, ClampedSwiglu):
                return clamped_swiglu(gates.float(), activation).to(tiles.dtype)
            return reference.activate(gates, activation, gates.shape[1] > self._down.inputs).to(tiles.dtype)
        activated = gates.new_empty((len(gates), self._down.inputs), dtype=tiles.dtype)
        if isinstance(activation, ClampedSwiglu):
            pointwise.clamped_swiglu(gates, activation, activated, tiles)
        else:
            pointwise.activate(gates, activation, activated, tiles)
        return activated


def _suits_grouped_mm(weight: DeviceWeight) -> bool:
    """torch takes no bias, and rows whose length is a multiple of 16 bytes."""
    (part, *others), sides = weight.parts, (weight.inputs, sum(weight.widths))
    return part.kind == "dense" and not others and weight.bias is None and not any(side % 8 for side in sides)
