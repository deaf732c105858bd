"""A dropless mixture of experts: route, multiply in groups, and add up each token's results."""

from dataclasses import replace
from typing import Protocol

from torch import Tensor

from graft_server.kernels.interface import Activation, ClampedSwiglu
from graft_server.kernels.triton.batch import TritonBatch
from graft_server.kernels.triton.ops.lora import add_lora
from graft_server.kernels.triton.ops.matmul import matmul
from graft_server.kernels.triton.ops.pointwise import activate, clamped_swiglu
from graft_server.kernels.triton.ops.routing import Routing, combine
from graft_server.kernels.triton.tiles import Tiles
from graft_server.kernels.triton.weights import DeviceWeight


class ExpertMatmuls(Protocol):
    """Both write a row for each pair."""

    def up(self, x: Tensor, out: Tensor, routing: Routing) -> None: ...

    def down(self, x: Tensor, out: Tensor, routing: Routing) -> None: ...


class GroupedMatmuls:
    def __init__(self, gate_up: DeviceWeight, down: DeviceWeight, tiles: Tiles) -> None:
        self._gate_up, self._down, self._tiles = gate_up, down, tiles

    def up(self, x: Tensor, out: Tensor, routing: Routing) -> None:
        matmul(x, self._gate_up, out, routing, self._tiles)

    def down(self, x: Tensor, out: Tensor, routing: Routing) -> None:
        matmul(x, self._down, out, routing, self._tiles)


class Experts:
    def __init__(
        self,
        gate_up: DeviceWeight,
        down: DeviceWeight,
        matmuls: ExpertMatmuls,
        activation: Activation | ClampedSwiglu,
    ) -> None:
        # `matmuls` may hold the matrices in a layout of its own, and LoRA needs none.
        self._gate_up, self._down = replace(gate_up, parts=[]), replace(down, parts=[])
        self._matmuls = matmuls
        self._activation = activation

    def mix(self, x: Tensor, routing: Routing, out: Tensor, batch: TritonBatch) -> None:
        pairs, tiles = len(routing.shares), batch.shared.tiles
        gates, activated = (
            x.new_empty(pairs, sum(self._gate_up.widths)),
            x.new_empty(pairs, self._down.inputs),
        )
        results = x.new_empty(pairs, out.shape[1])
        self._matmuls.up(x, gates, routing)
        add_lora(x, self._gate_up, gates, batch, routing)
        if isinstance(self._activation, ClampedSwiglu):
            clamped_swiglu(gates, self._activation, activated, tiles)
        else:
            activate(gates, self._activation, activated, tiles)
        self._matmuls.down(activated, results, routing)
        add_lora(activated, self._down, results, batch, routing)
        combine(results, routing, out, tiles)
