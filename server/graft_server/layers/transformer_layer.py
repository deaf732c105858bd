"""One layer of a model: a mixer and a feed-forward part, either of which may be absent."""

from torch import Tensor

from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.interface import Cache, Op
from graft_server.layers.binder import Binder
from graft_server.layers.mixers.factory import PagedMixer, new_mixer
from graft_server.layers.mlp import Mlp
from graft_server.layers.moe import MoeBesideMlp, SparseMoe
from graft_server.layers.per_layer_inputs import PerLayerInput
from graft_server.spec.model import ModelSpec
from graft_server.weights.layout import ModelLayout, NormLayout


class TransformerLayer:
    def __init__(self, spec: ModelSpec, layer: int, parallel: ParallelState, layout: ModelLayout) -> None:
        names, experts, inner = spec.names, spec.expert_names(layer), spec.mlp_size(layer)
        self._spec, self._layer, self._parallel = spec, layer, parallel

        def norms(part: object, *modules: str | None) -> list[NormLayout | None]:
            return [
                layout.add_norm(names.in_layer(layer, module), (spec.hidden_size,))
                if part and module
                else None
                for module in modules
            ]

        self._mixer = new_mixer(spec, layer, parallel, layout)
        self._mlp: Mlp | SparseMoe | None = None
        self._beside_mlp = None
        if inner:
            self._mlp = Mlp(spec, names.mlp, inner, layer, parallel, layout)
            self._beside_mlp = MoeBesideMlp(spec, experts, layer, parallel, layout) if experts else None
        elif experts:
            self._mlp = SparseMoe(spec, experts, layer, parallel, layout)
        mixer_norm = None if layer in spec.unnormed_layers else names.attention_norm
        self._mixer_norm, self._mixer_output_norm = norms(
            self._mixer, mixer_norm, names.attention_output_norm
        )
        self._mlp_norm, self._mlp_output_norm = norms(self._mlp, names.mlp_norm, names.mlp_output_norm)
        self._per_layer_input = PerLayerInput(spec, layer, layout) if spec.per_layer_input_size else None

    @property
    def attention(self) -> PagedMixer:
        assert isinstance(self._mixer, PagedMixer)
        return self._mixer

    def bind(
        self,
        binder: Binder,
        residual: Tensor,
        pending: Tensor | None,
        cos_sin: Tensor | None,
        cache: Cache | None,
        delta: Tensor,
    ) -> tuple[list[Op], Tensor | None]:
        """With norms first. It adds what is pending to the residual, and says what it leaves pending.

        An addition waits for the next norm, whose kernel does both in one pass.
        """
        spec, kernels, ops = self._spec, binder.kernels, list[Op]()

        def input_through(norm: NormLayout | None) -> Tensor:
            if norm:
                normed = binder.matmul_input("normed", spec.hidden_size)
                ops.extend(self._norm(binder, norm, residual, pending, normed))
                return normed
            if pending is not None:
                ops.append(kernels.add(pending, None, residual))
            return residual

        if self._mixer:
            x = input_through(self._mixer_norm)
            ops += self._mix(binder, x, cos_sin, cache, delta)
            if self._mlp and spec.parallel_mlp:
                beside = binder.buffer("parallel mlp", spec.hidden_size)
                ops += [*self._mlp.bind(binder, x, beside), kernels.add(beside, None, delta)]
            ops += self._parallel.all_reduce(delta)
            ops += self._norm(binder, self._mixer_output_norm, delta, None, delta)
            pending = delta
        if self._mlp and not spec.parallel_mlp:
            x = input_through(self._mlp_norm)
            ops += [*self._mlp.bind(binder, x, delta), *self._parallel.all_reduce(delta)]
            ops += self._beside_mlp.bind(binder, residual, delta) if self._beside_mlp else []
            ops += self._norm(binder, self._mlp_output_norm, delta, None, delta)
            pending = delta
        if self._per_layer_input:
            x = input_through(None)
            ops += self._per_layer_input.bind(binder, x, delta)
        if not spec.names.layer_scalar:
            return ops, pending
        scalar = binder.floats(spec.names.in_layer(self._layer, spec.names.layer_scalar), 1)
        return [*ops, kernels.add(delta, None, residual, float(scalar))], None

    def bind_post_norm(self, binder: Binder, states: Tensor, cache: Cache, delta: Tensor) -> list[Op]:
        """BERT's layer."""
        assert self._mlp
        return [
            *self._mix(binder, states, None, cache, delta),
            *self._parallel.all_reduce(delta),
            *self._norm(binder, self._mixer_norm, states, delta, states),
            *self._mlp.bind(binder, states, delta),
            *self._parallel.all_reduce(delta),
            *self._norm(binder, self._mlp_norm, states, delta, states),
        ]

    def _mix(
        self, binder: Binder, x: Tensor, cos_sin: Tensor | None, cache: Cache | None, out: Tensor
    ) -> list[Op]:
        assert self._mixer
        if not isinstance(self._mixer, PagedMixer):
            return self._mixer.bind(binder, x, out)
        assert cache
        return self._mixer.bind(binder, x, cos_sin, cache, out)

    def _norm(
        self, binder: Binder, place: NormLayout | None, x: Tensor, added: Tensor | None, out: Tensor
    ) -> list[Op]:
        spec = self._spec
        return (
            [binder.kernels.norm(x, added, spec.residual_scale, binder.norm(place, spec), out)]
            if place
            else []
        )
