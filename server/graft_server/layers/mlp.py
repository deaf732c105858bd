"""The feed-forward part of a layer, dense or as experts.

Ranks split the inner features, so what one writes is its part of a sum over the ranks.
"""

from dataclasses import replace

from torch import Tensor

from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.interface import Op
from graft_server.layers.binder import Binder
from graft_server.layers.projections import Outputs, column_parallel, row_parallel
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import ExpertNames, ModuleNames
from graft_server.weights.layout import ModelLayout, WeightName, WeightSlice, matrix


class Mlp:
    def __init__(
        self,
        spec: ModelSpec,
        names: ModuleNames,
        inner: int,
        layer: int,
        parallel: ParallelState,
        layout: ModelLayout,
    ) -> None:
        hidden, own = spec.hidden_size, parallel.partition(inner)
        ups = [Outputs(module, inner, own) for module in (names.gate, names.up) if module]
        self._up = layout.add(*column_parallel(names, layer, ups, hidden), biased=spec.mlp_bias)
        self._down = layout.add(
            row_parallel(names, layer, names.down, (hidden, inner), own), biased=spec.mlp_bias
        )
        self._activation = spec.activation

    def bind(self, binder: Binder, x: Tensor, out: Tensor) -> list[Op]:
        up = binder.buffer("up", self._up.outputs)
        activated = binder.buffer("activated", len(self._down.slices[0].columns))
        return [
            binder.linear(x, self._up, up),
            binder.kernels.activate(up, self._activation, activated),
            binder.linear(activated, self._down, out),
        ]


class SparseMoe:
    """Every rank has the whole router and a slice of every expert, so no token changes rank."""

    def __init__(
        self, spec: ModelSpec, names: ExpertNames, layer: int, parallel: ParallelState, layout: ModelLayout
    ) -> None:
        hidden, inner, own = (
            spec.hidden_size,
            spec.moe_intermediate_size,
            parallel.partition(spec.moe_intermediate_size),
        )

        def modules(templates: tuple[str, ...], expert: int) -> list[str]:
            return spec.names.in_layer(layer, *(template.format(expert=expert) for template in templates))

        def or_stacked(
            part: WeightSlice, stacks: tuple[str, ...], shape: tuple[int, int], expert: int, row: int
        ) -> WeightSlice:
            stacked = [
                WeightName(name, (spec.num_experts, *shape), row, expert) for name in modules(stacks, expert)
            ]
            return replace(part, weight_names=(*part.weight_names, *stacked), quantizable=True)

        def up(templates: tuple[str, ...], expert: int, first_row: int) -> WeightSlice:
            part = matrix(modules(templates, expert), inner, hidden, rows=own)
            return or_stacked(part, names.stacked_gate_up, (2 * inner, hidden), expert, first_row)

        def down(expert: int) -> WeightSlice:
            part = matrix(modules(names.down, expert), hidden, inner, columns=own)
            return or_stacked(part, names.stacked_down, (hidden, inner), expert, 0)

        self._router = layout.add(matrix(spec.names.in_layer(layer, *names.router), spec.num_experts, hidden))
        self._gate_up = [
            layout.add(up(names.gate, e, 0), up(names.up, e, inner)) for e in range(spec.num_experts)
        ]
        self._down = [layout.add(down(expert)) for expert in range(spec.num_experts)]
        self._shared = None
        if names.shared:
            root = names.shared
            inside = replace(
                spec.names, gate=f"{root}.gate_proj", up=f"{root}.up_proj", down=f"{root}.down_proj"
            )
            self._shared = Mlp(spec, inside, spec.shared_expert_intermediate_size, layer, parallel, layout)
            self._shared_gate = layout.add(matrix(spec.names.in_layer(layer, names.shared_gate), 1, hidden))
        self._spec = spec

    def bind(self, binder: Binder, x: Tensor, out: Tensor) -> list[Op]:
        spec, kernels = self._spec, binder.kernels
        scores = binder.buffer("expert scores", spec.num_experts)
        gate_up, down = list(map(binder.weight, self._gate_up)), list(map(binder.weight, self._down))
        ops = [
            binder.linear(x, self._router, scores),
            kernels.fused_moe(
                x,
                scores,
                spec.num_experts_per_tok,
                gate_up,
                down,
                spec.activation,
                out,
                spec.norm_topk_prob,
            ),
        ]
        if self._shared:
            shared, gate = binder.buffer("shared expert", spec.hidden_size), binder.buffer("shared gate", 1)
            ops += [
                *self._shared.bind(binder, x, shared),
                binder.linear(x, self._shared_gate, gate),
                kernels.add(shared, gate, out),
            ]
        return ops
