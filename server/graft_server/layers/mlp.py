"""The feed-forward part of a layer, dense or as experts. Ranks split the inner features."""

from dataclasses import replace

from torch import Tensor

from graft_server.kernels.interface import Op
from graft_server.layers.binder import Binder
from graft_server.models.spec import ExpertNames, Spec
from graft_server.ranks import Ranks
from graft_server.weights.layout import Layout, Slice, Spelling, matrix


class DenseMlp:
    def __init__(self, spec: Spec, layer: int, ranks: Ranks, layout: Layout) -> None:
        names, hidden, inner = spec.names, spec.hidden_size, spec.inner_size
        own = ranks.share(inner)
        ups = [
            matrix(names.in_layer(layer, name), inner, hidden, rows=own)
            for name in (names.gate, names.up)
            if name
        ]
        down = matrix(names.in_layer(layer, names.down), hidden, inner, columns=own)
        self._up = layout.add(*ups, biased=spec.mlp_bias)
        self._down = layout.add(down, biased=spec.mlp_bias)
        self._spec = spec
        self._ranks = ranks

    def bind(self, binder: Binder, x: Tensor, out: Tensor) -> list[Op]:
        up = binder.buffer("up", self._up.outputs)
        activated = binder.buffer("activated", len(self._ranks.share(self._spec.inner_size)))
        return [
            binder.linear(x, self._up, up),
            binder.kernels.activate(up, self._spec.activation, activated),
            binder.linear(activated, self._down, out),
            *self._ranks.sum(out),
        ]


class ExpertMlp:
    """Every rank has the whole router and a slice of every expert, so no token changes rank."""

    def __init__(self, spec: Spec, names: ExpertNames, layer: int, ranks: Ranks, layout: Layout) -> None:
        hidden, inner, own = spec.hidden_size, spec.inner_size, ranks.share(spec.inner_size)

        def modules(templates: tuple[str, ...], expert: int) -> list[str]:
            return spec.names.in_layer(layer, *(template.format(expert=expert) for template in templates))

        def or_stacked(
            part: Slice, stacks: tuple[str, ...], shape: tuple[int, int], expert: int, row: int
        ) -> Slice:
            stacked = [
                Spelling(name, (spec.experts, *shape), row, expert) for name in modules(stacks, expert)
            ]
            return replace(part, spellings=(*part.spellings, *stacked))

        def up(templates: tuple[str, ...], expert: int, first_row: int) -> Slice:
            part = matrix(modules(templates, expert), inner, hidden, rows=own)
            return or_stacked(part, names.stacked_gate_up, (2 * inner, hidden), expert, first_row)

        def down(expert: int) -> Slice:
            part = matrix(modules(names.down, expert), hidden, inner, columns=own)
            return or_stacked(part, names.stacked_down, (hidden, inner), expert, 0)

        self._router = layout.add(matrix(spec.names.in_layer(layer, *names.router), spec.experts, hidden))
        self._gate_up = [
            layout.add(up(names.gate, e, 0), up(names.up, e, inner)) for e in range(spec.experts)
        ]
        self._down = [layout.add(down(expert)) for expert in range(spec.experts)]
        self._spec = spec
        self._ranks = ranks

    def bind(self, binder: Binder, x: Tensor, out: Tensor) -> list[Op]:
        spec = self._spec
        scores = binder.buffer("expert scores", spec.experts)
        gate_up, down = list(map(binder.weight, self._gate_up)), list(map(binder.weight, self._down))
        return [
            binder.linear(x, self._router, scores),
            binder.kernels.experts(x, scores, spec.experts_per_token, gate_up, down, spec.activation, out),
            *self._ranks.sum(out),
        ]
