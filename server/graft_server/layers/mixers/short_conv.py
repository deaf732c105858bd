"""LFM2's gated short convolution. Ranks split it by channel."""

from torch import Tensor

from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.interface import Op
from graft_server.layers.binder import Binder
from graft_server.layers.mixers.recurrent import CausalConv
from graft_server.layers.projections import Outputs, column_parallel, row_parallel
from graft_server.spec.mixers import ShortConvSpec
from graft_server.spec.model import ModelSpec
from graft_server.weights.layout import ModelLayout


class ShortConv:
    def __init__(
        self, spec: ModelSpec, mixer: ShortConvSpec, layer: int, parallel: ParallelState, layout: ModelLayout
    ) -> None:
        names, hidden, root, own = (
            spec.names,
            spec.hidden_size,
            mixer.module,
            parallel.partition(mixer.channels),
        )
        parts = [Outputs(f"{root}.in_proj", mixer.channels, own)] * 3
        self._input = layout.add(*column_parallel(names, layer, parts, hidden), biased=mixer.bias)
        modules = names.in_layer(layer, f"{root}.conv")
        self._conv = CausalConv(modules, mixer.channels, mixer.conv_kernel, mixer.bias, "identity", [own])
        output = row_parallel(names, layer, f"{root}.out_proj", (hidden, mixer.channels), own)
        self._output = layout.add(output, biased=mixer.bias)

    def bind(self, binder: Binder, x: Tensor, out: Tensor) -> list[Op]:
        projected = binder.buffer("qkv", self._input.outputs)
        before, after, values = projected.chunk(3, dim=1)
        gated, mixed = (binder.buffer(name, values.shape[1]) for name in ("gated", "attended"))
        return [
            binder.linear(x, self._input, projected),
            binder.kernels.gate(before, "identity", values, gated),
            self._conv.bind(binder, gated, mixed),
            binder.kernels.gate(after, "identity", mixed, mixed),
            binder.linear(mixed, self._output, out),
        ]
