"""One layer of a model."""

from torch import Tensor

from graft_server.distributed.parallel_state import Ranks
from graft_server.kernels.interface import Cache, Op
from graft_server.layers.attention import Attention
from graft_server.layers.binder import Binder
from graft_server.layers.mlp import DenseMlp, ExpertMlp
from graft_server.spec.model import Spec
from graft_server.weights.layout import Layout, NormPlace


class Block:
    def __init__(self, spec: Spec, layer: int, ranks: Ranks, layout: Layout) -> None:
        names, experts = spec.names, spec.expert_names(layer)

        def norm(module: str | None) -> NormPlace | None:
            return layout.add_norm(names.in_layer(layer, module), (spec.hidden_size,)) if module else None

        self._attention_norm = norm(names.attention_norm)
        self.attention = Attention(spec, layer, ranks, layout)
        self._attention_output_norm = norm(names.attention_output_norm)
        self._mlp_norm = norm(names.mlp_norm)
        self._mlp = (
            ExpertMlp(spec, experts, layer, ranks, layout)
            if experts
            else DenseMlp(spec, names, spec.inner_size, layer, ranks, layout)
        )
        self._mlp_output_norm = norm(names.mlp_output_norm)
        self._spec = spec
        self._ranks = ranks

    def bind(
        self,
        binder: Binder,
        residual: Tensor,
        pending: Tensor | None,
        angles: Tensor | None,
        cache: Cache,
        delta: Tensor,
    ) -> list[Op]:
        """A decoder's layer. It adds what is pending to the residual, and leaves `delta` pending."""
        normed = binder.buffer("normed", self._spec.hidden_size)
        attend = [
            *self._norm(binder, self._attention_norm, residual, pending, normed),
            *self.attention.bind(binder, normed, angles, cache, delta),
        ]
        if not self._mlp_norm:
            beside = binder.buffer("beside", self._spec.hidden_size)
            mlp = self._mlp.bind(binder, normed, beside)
            return [*attend, *mlp, binder.kernels.add(beside, None, delta), *self._ranks.sum(delta)]
        return [
            *attend,
            *self._ranks.sum(delta),
            *self._norm(binder, self._attention_output_norm, delta, None, delta),
            *self._norm(binder, self._mlp_norm, residual, delta, normed),
            *self._mlp.bind(binder, normed, delta),
            *self._ranks.sum(delta),
            *self._norm(binder, self._mlp_output_norm, delta, None, delta),
        ]

    def bind_norms_last(self, binder: Binder, states: Tensor, cache: Cache, delta: Tensor) -> list[Op]:
        """An encoder's layer."""
        return [
            *self.attention.bind(binder, states, None, cache, delta),
            *self._ranks.sum(delta),
            *self._norm(binder, self._attention_norm, states, delta, states),
            *self._mlp.bind(binder, states, delta),
            *self._ranks.sum(delta),
            *self._norm(binder, self._mlp_norm, states, delta, states),
        ]

    def _norm(
        self, binder: Binder, place: NormPlace | None, x: Tensor, added: Tensor | None, out: Tensor
    ) -> list[Op]:
        spec = self._spec
        return (
            [binder.kernels.norm(x, added, spec.residual_scale, binder.norm(place, spec), out)]
            if place
            else []
        )
