"""The dense feed-forward part of a layer.

Ranks split the inner features, so what one writes is its part of a sum over the ranks.
"""

from torch import Tensor

from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.interface import Op
from graft_server.layers.binder import Binder
from graft_server.layers.projections import Outputs, column_parallel, row_parallel
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import MlpNames
from graft_server.weights.layout import ModelLayout


class Mlp:
    def __init__(
        self,
        spec: ModelSpec,
        names: MlpNames,
        inner: int,
        layer: int,
        parallel: ParallelState,
        layout: ModelLayout,
    ) -> None:
        hidden, own = spec.hidden_size, parallel.partition(inner)
        ups = [Outputs(module, inner, own) for module in (names.gate, names.up) if module]
        self._up = layout.add(*column_parallel(spec.names, layer, ups, hidden), biased=spec.mlp_bias)
        self._down = layout.add(
            row_parallel(spec.names, layer, names.down, (hidden, inner), own), biased=spec.mlp_bias
        )
        self._activation = spec.activation

    def bind(self, binder: Binder, x: Tensor, out: Tensor) -> list[Op]:
        up = binder.matmul_output("up", self._up.outputs)
        activated = binder.matmul_input("activated", len(self._down.slices[0].columns))
        return [
            binder.linear(x, self._up, up),
            binder.kernels.activate(up, self._activation, activated),
            binder.linear(activated, self._down, out),
        ]
