"""Self-attention over this rank's heads."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.interface import AttentionConfig, Cache, ColumnRun, NormWeights, Op
from graft_server.layers.binder import Binder, CachePlacement
from graft_server.layers.images import attend_both_ways
from graft_server.layers.mixers.heads import GroupedHeads, features
from graft_server.layers.projections import Outputs, column_parallel, row_parallel
from graft_server.layers.split_norm import SplitNorm
from graft_server.spec.mixers import AttentionSpec
from graft_server.spec.model import ModelSpec
from graft_server.weights.layout import ModelLayout, NormLayout


class Attention:
    def __init__(
        self, spec: ModelSpec, mixer: AttentionSpec, layer: int, parallel: ParallelState, layout: ModelLayout
    ) -> None:
        names, size = spec.names, mixer.head_size
        ranks = [
            GroupedHeads(range(*heads), mixer.num_heads // mixer.num_kv_heads)
            for heads in pairwise(parallel.head_bounds)
        ]
        self._own = own = ranks[parallel.tp_rank]
        self._spec, self._mixer, self._layer = spec, mixer, layer
        self.kv_shape = len(own.groups), size

        def norm(module: str, partitions: list[range]) -> NormLayout | SplitNorm:
            modules, total = names.in_layer(layer, module), partitions[-1].stop
            if spec.norm_across_heads:
                return SplitNorm(
                    modules, total * size, [features(each, size) for each in partitions], parallel, layout
                )
            if spec.norm_per_head:
                return layout.add_norm(
                    modules, (total, size), own=features(partitions[parallel.tp_rank], size)
                )
            return layout.add_norm(modules, (size,))

        query_size = size * (1 + mixer.output_gate)
        queries = Outputs(names.query, mixer.num_heads * query_size, features(own.heads, query_size))
        keys = Outputs(names.key, mixer.num_kv_heads * size, features(own.groups, size))
        qkv = column_parallel(
            names, layer, [queries, keys, keys._replace(module=names.value)], spec.hidden_size
        )
        if mixer.key_is_value:
            qkv[2] = qkv[1]
        has_keys = mixer.kv_layer is None
        self._qkv = layout.add(*(qkv if has_keys else qkv[:1]), biased=spec.qkv_bias)
        self._query_norm = (
            norm(names.query_norm, [each.heads for each in ranks]) if names.query_norm else None
        )
        self._key_norm = (
            norm(names.key_norm, [each.groups for each in ranks]) if names.key_norm and has_keys else None
        )
        self._value_norm = layout.add_norm([], (size,)) if spec.value_norm and has_keys else None
        shape = spec.hidden_size, mixer.num_heads * size
        output = row_parallel(names, layer, names.attention_output, shape, features(own.heads, size))
        self._output = layout.add(output, biased=spec.output_bias)

    def new_cache(self, binder: Binder, placement: CachePlacement) -> Cache:
        names, own = self._spec.names, self._own.groups
        keys, values = (names.in_layer(self._layer, each) for each in (names.key, names.value))
        scales = binder.checkpoint.cache_scales(keys, values, self._mixer.num_kv_heads)
        return binder.cache(
            placement, *self.kv_shape, None if scales is None else scales[:, own.start : own.stop]
        )

    def bind(self, binder: Binder, x: Tensor, cos_sin: Tensor | None, cache: Cache, out: Tensor) -> list[Op]:
        spec, mixer, kernels = self._spec, self._mixer, binder.kernels
        cos_sin = None if self._layer in spec.nope_layers else cos_sin
        width = len(self._own.heads) * mixer.head_size
        qkv = binder.buffer("qkv", self._qkv.outputs - width * mixer.output_gate)
        attended = binder.matmul_input("attended", width)
        gates = binder.buffer("output gates", width) if mixer.output_gate else None
        ops = [*self._project(binder, x, qkv, gates), *self._normalize(binder, qkv, width)]
        if spec.query_scaling:
            ops.append(kernels.scale_by_position(qkv[:, :width], *spec.query_scaling))
        if mixer.kv_layer is None:
            ops.append(kernels.rope_and_cache(qkv, cos_sin, cache, spec.rope_interleaved))
        elif cos_sin is not None:
            ops.append(kernels.rope(qkv, cos_sin, mixer.head_size))
        config = self._config(binder)
        ops.append(kernels.attention(qkv, cache, config, attended))
        if spec.vision and self._layer in spec.vision.bidirectional_layers:
            ops.append(attend_both_ways(kernels, qkv, cache, config, attended))
        if gates is not None:
            ops.append(kernels.gate(gates, "sigmoid", attended, attended))
        return [*ops, binder.linear(attended, self._output, out)]

    def _project(self, binder: Binder, x: Tensor, qkv: Tensor, gates: Tensor | None) -> list[Op]:
        if gates is None:
            return [binder.linear(x, self._qkv, qkv)]
        both, size, width = (
            binder.buffer("gated qkv", self._qkv.outputs),
            self._mixer.head_size,
            gates.shape[1],
        )
        queries = [ColumnRun(2 * column, column, size) for column in range(0, width, size)]
        return [
            binder.linear(x, self._qkv, both),
            binder.kernels.copy_columns(
                both, [*queries, ColumnRun(2 * width, width, qkv.shape[1] - width)], qkv
            ),
            binder.kernels.copy_columns(
                both, [run._replace(source=run.source + size) for run in queries], gates
            ),
        ]

    def _normalize(self, binder: Binder, qkv: Tensor, first_key: int) -> list[Op]:
        spec, size, ops = self._spec, self._mixer.head_size, []
        first_value = first_key + len(self._own.groups) * size
        for norm, columns in (
            (self._query_norm, range(first_key)),
            (self._key_norm, range(first_key, first_value)),
        ):
            if isinstance(norm, SplitNorm):
                ops += norm.bind(binder, spec, qkv, columns.start)
            elif norm:
                ops.append(binder.kernels.qk_norm(qkv, columns, size, binder.norm(norm, spec)))
        if self._value_norm:
            unweighted = NormWeights(
                torch.ones(size), None, spec.norm_epsilon, False, self._value_norm.module_id
            )
            ops.append(binder.kernels.qk_norm(qkv, range(first_value, qkv.shape[1]), size, unweighted))
        return ops

    def _config(self, binder: Binder) -> AttentionConfig:
        spec, layer, heads = self._spec, self._layer, self._own.heads
        config = AttentionConfig(
            head_bounds=self._own.bounds,
            scale=spec.attention_scales[layer] if spec.attention_scales else self._mixer.head_size**-0.5,
            sliding_window=spec.sliding_windows[layer] if spec.sliding_windows else None,
            causal=not spec.is_encoder,
            soft_cap=spec.attn_logit_softcapping,
        )
        if not spec.names.attention_sinks:
            return config
        sinks = binder.floats(spec.names.in_layer(layer, spec.names.attention_sinks), self._mixer.num_heads)
        return replace(config, sinks=tuple(sinks[heads.start : heads.stop].tolist()))
