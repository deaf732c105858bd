"""One layer of a model."""

from torch import Tensor

from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.interface import Cache, Op
from graft_server.layers.attention import Attention
from graft_server.layers.binder import Binder
from graft_server.layers.mlp import Mlp, SparseMoe
from graft_server.spec.model import ModelSpec
from graft_server.weights.layout import ModelLayout, NormLayout


class TransformerLayer:
    def __init__(self, spec: ModelSpec, layer: int, parallel: ParallelState, layout: ModelLayout) -> None:
        names, experts = spec.names, spec.expert_names(layer)

        def norm(module: str | None) -> NormLayout | None:
            return layout.add_norm(names.in_layer(layer, module), (spec.hidden_size,)) if module else None

        self._attention_norm = norm(names.attention_norm)
        self.attention = Attention(spec, layer, parallel, layout)
        self._attention_output_norm = norm(names.attention_output_norm)
        self._mlp_norm = norm(names.mlp_norm)
        self._mlp = (
            SparseMoe(spec, experts, layer, parallel, layout)
            if experts
            else Mlp(spec, names, spec.intermediate_size, layer, parallel, layout)
        )
        self._mlp_output_norm = norm(names.mlp_output_norm)
        self._spec = spec
        self._parallel = parallel

    def bind(
        self,
        binder: Binder,
        residual: Tensor,
        pending: Tensor | None,
        cos_sin: Tensor | None,
        cache: Cache,
        delta: Tensor,
    ) -> list[Op]:
        """A decoder's layer. It adds what is pending to the residual, and leaves `delta` pending."""
        normed = binder.buffer("normed", self._spec.hidden_size)
        attend = [
            *self._norm(binder, self._attention_norm, residual, pending, normed),
            *self.attention.bind(binder, normed, cos_sin, cache, delta),
        ]
        if not self._mlp_norm:
            mlp_output = binder.buffer("parallel mlp", self._spec.hidden_size)
            mlp = self._mlp.bind(binder, normed, mlp_output)
            return [
                *attend,
                *mlp,
                binder.kernels.add(mlp_output, None, delta),
                *self._parallel.all_reduce(delta),
            ]
        return [
            *attend,
            *self._parallel.all_reduce(delta),
            *self._norm(binder, self._attention_output_norm, delta, None, delta),
            *self._norm(binder, self._mlp_norm, residual, delta, normed),
            *self._mlp.bind(binder, normed, delta),
            *self._parallel.all_reduce(delta),
            *self._norm(binder, self._mlp_output_norm, delta, None, delta),
        ]

    def bind_post_norm(self, binder: Binder, states: Tensor, cache: Cache, delta: Tensor) -> list[Op]:
        """An encoder's layer."""
        return [
            *self.attention.bind(binder, states, None, cache, delta),
            *self._parallel.all_reduce(delta),
            *self._norm(binder, self._attention_norm, states, delta, states),
            *self._mlp.bind(binder, states, delta),
            *self._parallel.all_reduce(delta),
            *self._norm(binder, self._mlp_norm, states, delta, states),
        ]

    def _norm(
        self, binder: Binder, place: NormLayout | None, x: Tensor, added: Tensor | None, out: Tensor
    ) -> list[Op]:
        spec = self._spec
        return (
            [binder.kernels.norm(x, added, spec.residual_scale, binder.norm(place, spec), out)]
            if place
            else []
        )
