"""Gives layers their weights, buffers and caches, and counts the memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graft_server.kernels.interface import Cache, Kernels, Norm, Op, Weight
from graft_server.models.spec import Spec
from graft_server.weights.checkpoint import Checkpoint
from graft_server.weights.layout import NormPlace, Projection


class Binder:
    def __init__(self, kernels: Kernels, checkpoint: Checkpoint, step_tokens: int) -> None:
        self.kernels = kernels
        self.checkpoint = checkpoint
        self.step_tokens = step_tokens
        self.weight_bytes = 0
        self.caches: list[Cache] = []
        self._buffers: dict[str, Tensor] = {}

    def buffer(self, name: str, width: int, rows: int | None = None) -> Tensor:
        """Layers run one after another, so they share the buffer of a name."""
        if name not in self._buffers:
            self._buffers[name] = torch.empty(rows or self.step_tokens, width, device=self.kernels.device)
        return self._buffers[name]

    def pack(self, slices: Sequence[Tensor], bias: Tensor | None, site: int) -> Weight:
        weight = self.kernels.pack_weight(slices, bias, site)
        self.weight_bytes += weight.nbytes
        return weight

    def weight(self, projection: Projection) -> Weight:
        slices = projection.slices
        bias = None
        if projection.biased:
            # Where ranks split the inputs, their results are summed, and only one adds the bias.
            bias = torch.cat([self.checkpoint.bias(each) * (each.columns.start == 0) for each in slices])
        return self.pack([self.checkpoint.matrix(each) for each in slices], bias, projection.site)

    def linear(self, x: Tensor, projection: Projection, out: Tensor) -> Op:
        return self.kernels.linear(x, self.weight(projection), out)

    def norm(self, place: NormPlace, spec: Spec) -> Norm:
        def read(parameter: str) -> Tensor:
            return self.checkpoint.vector(place.modules, parameter, spec.hidden_size).float() * place.scale

        bias = read("bias") if spec.layer_norm else None
        return Norm(read("weight"), bias, spec.norm_epsilon, spec.layer_norm, place.site)

    def cache(self, blocks: int, kv_heads: int, head_size: int) -> Cache:
        cache = self.kernels.new_cache(blocks, kv_heads, head_size)
        self.caches.append(cache)
        return cache
