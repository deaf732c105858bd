"""The feed-forward part of a layer as a mixture of experts."""

from dataclasses import replace

from torch import Tensor

from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.interface import ColumnRun, NormWeights, Op, RoutingConfig
from graft_server.layers.binder import Binder
from graft_server.layers.mlp import Mlp
from graft_server.layers.projections import Outputs, column_parallel, row_parallel
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import ExpertNames
from graft_server.weights.layout import ModelLayout, WeightName, WeightSlice, matrix


class SparseMoe:
    """Every rank has the whole router and a slice of every expert, so no token changes rank."""

    def __init__(
        self, spec: ModelSpec, names: ExpertNames, layer: int, parallel: ParallelState, layout: ModelLayout
    ) -> None:
        self._spec, self._names, self._layer, self._parallel = spec, names, layer, parallel
        hidden, experts = spec.hidden_size, range(spec.num_experts)
        router = matrix(spec.names.in_layer(layer, *names.router), spec.num_experts, hidden)
        self._router = layout.add(router, biased=spec.expert_bias)
        self._gate_up = [layout.add(*self._up_slices(expert), biased=spec.expert_bias) for expert in experts]
        self._down = [layout.add(self._down_slice(expert), biased=spec.expert_bias) for expert in experts]
        self._shared = self._shared_gate = self._latent = None
        if names.shared:
            self._shared = Mlp(
                spec, names.shared, spec.shared_expert_intermediate_size, layer, parallel, layout
            )
        if names.shared_gate:
            self._shared_gate = layout.add(matrix(spec.names.in_layer(layer, names.shared_gate), 1, hidden))
        if names.latent:
            width = spec.moe_latent_size
            (into,) = column_parallel(
                spec.names, layer, [Outputs(names.latent[0], width, range(width))], hidden
            )
            back = row_parallel(
                spec.names, layer, names.latent[1], (hidden, width), parallel.partition(width)
            )
            self._latent = layout.add(into, biased=spec.mlp_bias), layout.add(back, biased=spec.mlp_bias)

    def bind(self, binder: Binder, x: Tensor, out: Tensor, router_input: Tensor | None = None) -> list[Op]:
        """`out` gets this rank's part of a sum over the ranks."""
        scores = binder.buffer("expert scores", self._spec.num_experts)
        ops = [binder.linear(x if router_input is None else router_input, self._router, scores)]
        if self._latent:
            into, back = self._latent
            narrow, mixed = (
                binder.buffer(name, into.outputs) for name in ("expert inputs", "expert outputs")
            )
            columns = back.slices[0].columns
            own = binder.buffer("own expert outputs", len(columns))
            ops += [
                binder.linear(x, into, narrow),
                self._experts(binder, narrow, scores, mixed),
                *self._parallel.all_reduce(mixed),
                binder.kernels.copy_columns(mixed, [ColumnRun(columns.start, 0, len(columns))], own),
                binder.linear(own, back, out),
            ]
        else:
            ops.append(self._experts(binder, x, scores, out))
        if self._shared:
            shared, gate = binder.buffer("shared expert", out.shape[1]), None
            ops += self._shared.bind(binder, x, shared)
            if self._shared_gate:
                ops.append(binder.linear(x, self._shared_gate, gate := binder.buffer("shared gate", 1)))
            ops.append(binder.kernels.add(shared, gate, out))
        return ops

    def _experts(self, binder: Binder, x: Tensor, scores: Tensor, out: Tensor) -> Op:
        spec = self._spec

        def per_expert(name: str | None) -> tuple[float, ...]:
            return (
                tuple(binder.floats(spec.names.in_layer(self._layer, name), spec.num_experts).tolist())
                if name
                else ()
            )

        scale = spec.routed_scaling_factor
        routing = RoutingConfig(
            spec.num_experts_per_tok,
            spec.norm_topk_prob,
            spec.sigmoid_routing,
            per_expert(self._names.choice_bias),
            spec.n_group,
            spec.topk_group,
            per_expert(self._names.expert_scale) or (scale,) * (0 if scale == 1 else spec.num_experts),
        )
        gate_up, down = list(map(binder.weight, self._gate_up)), list(map(binder.weight, self._down))
        return binder.kernels.fused_moe(
            x, scores, routing, gate_up, down, spec.clamped_swiglu or spec.activation, out
        )

    def _up_slices(self, expert: int) -> list[WeightSlice]:
        spec, names, inner = self._spec, self._names, self._spec.moe_intermediate_size
        width, own = spec.moe_latent_size or spec.hidden_size, self._parallel.partition(inner)
        if spec.clamped_swiglu:
            # Gates and values alternate, so a rank's are one run of rows.
            both = WeightSlice((), range(2 * own.start, 2 * own.stop), range(width))
            return [self._or_stacked(both, names.stacked_gate_up, (2 * inner, width), expert)]
        halves = [names.gate, names.up] if spec.names.gate else [names.up]
        return [
            self._or_stacked(
                matrix(self._modules(templates, expert), inner, width, rows=own),
                names.stacked_gate_up,
                (len(halves) * inner, width),
                expert,
                half * inner,
            )
            for half, templates in enumerate(halves)
        ]

    def _down_slice(self, expert: int) -> WeightSlice:
        spec = self._spec
        shape = spec.moe_latent_size or spec.hidden_size, spec.moe_intermediate_size
        part = matrix(
            self._modules(self._names.down, expert), *shape, columns=self._parallel.partition(shape[1])
        )
        return self._or_stacked(part, self._names.stacked_down, shape, expert)

    def _or_stacked(
        self,
        part: WeightSlice,
        stacks: tuple[str, ...],
        shape: tuple[int, int],
        expert: int,
        first_row: int = 0,
    ) -> WeightSlice:
        stacked = [
            WeightName(name, (self._spec.num_experts, *shape), first_row, expert, self._names.transposed)
            for name in self._modules(stacks, expert)
        ]
        return replace(part, weight_names=(*part.weight_names, *stacked), quantizable=True)

    def _modules(self, templates: tuple[str, ...], expert: int) -> list[str]:
        return self._spec.names.in_layer(self._layer, *(each.format(expert=expert) for each in templates))


class MoeBesideMlp:
    """Gemma 4's experts, which read the residual through norms of their own, and add to the plain MLP."""

    def __init__(
        self, spec: ModelSpec, names: ExpertNames, layer: int, parallel: ParallelState, layout: ModelLayout
    ) -> None:
        self._spec, self._layer, self._parallel = spec, layer, parallel
        self._moe = SparseMoe(spec, names, layer, parallel, layout)
        self._norms = [
            layout.add_norm(spec.names.in_layer(layer, module), (spec.hidden_size,))
            for module in (
                "post_feedforward_layernorm_1",
                "pre_feedforward_layernorm_2",
                "post_feedforward_layernorm_2",
            )
        ]
        self._rfinal_norm = layout.add_norm([], (spec.hidden_size,))

    def bind(self, binder: Binder, residual: Tensor, out: Tensor) -> list[Op]:
        """`out` holds the plain MLP's whole result, and gets the whole sum."""
        spec, kernels, hidden = self._spec, binder.kernels, self._spec.hidden_size
        after_mlp, before, after = (binder.norm(place, spec) for place in self._norms)
        scale = binder.floats(spec.names.in_layer(self._layer, "router.scale"), hidden) * hidden**-0.5
        of_router = NormWeights(scale, None, spec.norm_epsilon, False, self._rfinal_norm.module_id)
        normed, routed = (binder.matmul_input(name, hidden) for name in ("normed", "router input"))
        mixed = binder.matmul_output("experts", hidden)
        return [
            kernels.norm(out, None, 1, after_mlp, out),
            kernels.norm(residual, None, 1, of_router, routed),
            kernels.norm(residual, None, 1, before, normed),
            *self._moe.bind(binder, normed, mixed, routed),
            *self._parallel.all_reduce(mixed),
            kernels.norm(mixed, None, 1, after, mixed),
            kernels.add(mixed, None, out),
        ]
