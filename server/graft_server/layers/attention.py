"""Self-attention over this rank's heads."""

from torch import Tensor

from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.interface import AttentionConfig, Cache, Op
from graft_server.layers.binder import Binder, CachePlacement
from graft_server.layers.projections import Outputs, column_parallel, row_parallel
from graft_server.spec.model import ModelSpec
from graft_server.weights.layout import ModelLayout, NormLayout


class Attention:
    """A rank has a run of query heads and every KV head that they read, so neighbours may share one."""

    def __init__(self, spec: ModelSpec, layer: int, parallel: ParallelState, layout: ModelLayout) -> None:
        names, size, own = spec.names, spec.head_size, parallel.heads
        group = spec.num_heads // spec.num_kv_heads
        own_kv = range(own.start // group, own[-1] // group + 1)

        def of_heads(module: str, total: int, heads: range) -> Outputs:
            return Outputs(module, total * size, range(heads.start * size, heads.stop * size))

        def head_norm(module: str, of: Outputs) -> NormLayout:
            modules = names.in_layer(layer, module)
            if spec.norm_per_head:
                return layout.add_norm(modules, (of.total // size, size), own=of.own)
            return layout.add_norm(modules, (size,))

        queries, keys = (
            of_heads(names.query, spec.num_heads, own),
            of_heads(names.key, spec.num_kv_heads, own_kv),
        )
        parts = [queries, keys, keys._replace(module=names.value)]
        self._qkv = layout.add(*column_parallel(names, layer, parts, spec.hidden_size), biased=spec.qkv_bias)
        self._head_norms = [
            (range(first, first + len(part.own)), head_norm(module, part))
            for module, part, first in (
                (names.query_norm, queries, 0),
                (names.key_norm, keys, len(queries.own)),
            )
            if module
        ]
        output = row_parallel(
            names, layer, names.attention_output, (spec.hidden_size, queries.total), queries.own
        )
        self._output = layout.add(output, biased=spec.output_bias)
        self._config = AttentionConfig(
            head_bounds=(*(max(0, kv * group - own.start) for kv in own_kv), len(own)),
            scale=spec.attention_scales[layer] if spec.attention_scales else size**-0.5,
            sliding_window=spec.sliding_windows[layer] if spec.sliding_windows else None,
            causal=spec.task == "generate",
            soft_cap=spec.attn_logit_softcapping,
        )
        self._spec, self._layer, self._own_kv = spec, layer, own_kv

    def new_cache(self, binder: Binder, placement: CachePlacement) -> Cache:
        spec, own = self._spec, self._own_kv
        keys, values = (spec.names.in_layer(self._layer, each) for each in (spec.names.key, spec.names.value))
        scales = binder.checkpoint.cache_scales(keys, values, spec.num_kv_heads)
        return binder.cache(
            placement, len(own), spec.head_size, None if scales is None else scales[:, own.start : own.stop]
        )

    def bind(self, binder: Binder, x: Tensor, cos_sin: Tensor | None, cache: Cache, out: Tensor) -> list[Op]:
        """`out` gets this rank's part of a sum over the ranks."""
        spec, kernels = self._spec, binder.kernels
        cos_sin = None if self._layer in spec.nope_layers else cos_sin
        qkv = binder.buffer("qkv", self._qkv.outputs)
        attended = binder.buffer("attended", self._config.head_bounds[-1] * spec.head_size)
        return [
            binder.linear(x, self._qkv, qkv),
            *(
                kernels.qk_norm(qkv, columns, spec.head_size, binder.norm(norm, spec))
                for columns, norm in self._head_norms
            ),
            kernels.rope_and_cache(qkv, cos_sin, cache, spec.rope_interleaved),
            kernels.attention(qkv, cache, self._config, attended),
            binder.linear(attended, self._output, out),
        ]
