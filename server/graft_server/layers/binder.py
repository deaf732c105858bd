"""Gives layers their weights, buffers and caches, and counts the memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graft_server.kernels.interface import Cache, Kernels, NormWeights, Op, Weight
from graft_server.kernels.quantized import Quantized
from graft_server.spec.model import ModelSpec
from graft_server.weights.checkpoint import Checkpoint
from graft_server.weights.layout import NormLayout, Projection


def norm_parameters(
    place: NormLayout, spec: ModelSpec, checkpoint: Checkpoint, replaced: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor | None]:
    """This rank's weight and bias as the kernels apply them, from the checkpoint unless replaced."""

    def own(parameter: str, offset: float) -> Tensor:
        whole = (
            replaced[parameter]
            if parameter in replaced
            else checkpoint.parameter(place.modules, parameter, place.shape)
        )
        return (whole.flatten()[place.own.start : place.own.stop].float() + offset) * place.scale

    offset = spec.norm_offset if place.offset is None else place.offset
    return own("weight", offset), own("bias", 0) if spec.norm_bias else None


class CachePlacement(NamedTuple):
    """Where a layer keeps its keys and values."""

    # Of all groups together.
    blocks: int
    # Layers of different groups have the same, since no block serves two groups at once.
    memory: int = 0
    group: int = 0
    # The KV heads and the head size that the memory has room for, if its layers differ in them.
    shape: tuple[int, int] | None = None


class Binder:
    def __init__(
        self, kernels: Kernels, checkpoint: Checkpoint, step_tokens: int, state_slots: int = 0
    ) -> None:
        self.kernels = kernels
        self.checkpoint = checkpoint
        self.step_tokens = step_tokens
        self.state_slots = state_slots
        self.weight_bytes = 0
        self.states: list[Tensor] = []
        self.caches: dict[int, Cache] = {}
        self._buffers: dict[tuple[str, int, torch.dtype], Tensor] = {}

    def buffer(
        self, name: str, width: int, rows: int | None = None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Layers run one after another, so they share the buffer of a name and a width."""
        key = name, width, dtype
        if key not in self._buffers:
            self._buffers[key] = torch.empty(
                rows or self.step_tokens, width, dtype=dtype, device=self.kernels.device
            )
        return self._buffers[key]

    def matmul_input(self, name: str, width: int) -> Tensor:
        return self.buffer(name, width, dtype=self.kernels.activation_dtypes.inputs)

    def matmul_output(self, name: str, width: int) -> Tensor:
        return self.buffer(name, width, dtype=self.kernels.activation_dtypes.outputs)

    def state(self, size: int) -> Tensor:
        """A row of floats for each state slot, in whatever order its kernel likes."""
        self.states.append(torch.empty(self.state_slots, size, device=self.kernels.device))
        return self.states[-1]

    def pack(self, slices: Sequence[Tensor | Quantized], bias: Tensor | None, module_id: int) -> Weight:
        weight = self.kernels.pack_weight(slices, bias, module_id)
        self.weight_bytes += weight.nbytes
        return weight

    def weight(self, projection: Projection) -> Weight:
        slices = projection.slices
        bias = None
        if projection.biased:
            # Where ranks split the inputs, their results are summed, and only one adds the bias.
            bias = torch.cat([self.checkpoint.bias(each) * (each.columns.start == 0) for each in slices])
        return self.pack([self.checkpoint.packed(each) for each in slices], bias, projection.module_id)

    def linear(self, x: Tensor, projection: Projection, out: Tensor) -> Op:
        return self.kernels.linear(x, self.weight(projection), out)

    def floats(self, names: Sequence[str], *shape: int) -> Tensor:
        """A small parameter that no adapter changes, whole and in float32."""
        modules = [name.rpartition(".")[0] for name in names]
        return self.checkpoint.parameter(modules, names[0].rpartition(".")[2], shape).float()

    def norm(self, place: NormLayout, spec: ModelSpec) -> NormWeights:
        weight, bias = norm_parameters(place, spec, self.checkpoint, {})
        return NormWeights(weight, bias, place.epsilon or spec.norm_epsilon, spec.layer_norm, place.module_id)

    def cache(self, placement: CachePlacement, kv_heads: int, head_size: int, scales: Tensor | None) -> Cache:
        if placement.memory not in self.caches:
            fp8 = self.checkpoint.quantization.fp8_cache
            shape = placement.shape or (kv_heads, head_size)
            self.caches[placement.memory] = self.kernels.new_cache(placement.blocks, *shape, fp8)
        memory = self.caches[placement.memory]
        return self.kernels.view_cache(memory, placement.group, scales, (kv_heads, head_size))
