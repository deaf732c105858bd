"""Self-attention over this rank's heads."""

from torch import Tensor

from graft_server.kernels.interface import Cache, Heads, Op
from graft_server.layers.binder import Binder
from graft_server.models.spec import Spec
from graft_server.ranks import Ranks
from graft_server.weights.layout import Layout, Slice, matrix


class Attention:
    """A rank has a run of query heads and every KV head that they read, so neighbours may share one."""

    def __init__(self, spec: Spec, layer: int, ranks: Ranks, layout: Layout) -> None:
        names, size, own = spec.names, spec.head_size, ranks.heads
        group = spec.heads // spec.kv_heads
        own_kv = range(own.start // group, own[-1] // group + 1)

        def features(heads: range) -> range:
            return range(heads.start * size, heads.stop * size)

        def of_heads(name: str, total: int, heads: range) -> Slice:
            return matrix(names.in_layer(layer, name), total * size, spec.hidden_size, rows=features(heads))

        self._qkv = layout.add(
            of_heads(names.query, spec.heads, own),
            of_heads(names.key, spec.kv_heads, own_kv),
            of_heads(names.value, spec.kv_heads, own_kv),
            biased=spec.attention_bias,
        )
        output = names.in_layer(layer, names.attention_output)
        self._output = layout.add(
            matrix(output, spec.hidden_size, spec.heads * size, columns=features(own)),
            biased=spec.attention_bias,
        )
        self._heads = Heads(
            bounds=(*(max(0, kv * group - own.start) for kv in own_kv), len(own)),
            scale=size**-0.5 if spec.attention_scale is None else spec.attention_scale,
            window=spec.windows[layer] if spec.windows else None,
            causal=spec.task == "generate",
        )
        self._head_size = size
        self._ranks = ranks

    def new_cache(self, binder: Binder, blocks: int) -> Cache:
        return binder.cache(blocks, len(self._heads.bounds) - 1, self._head_size)

    def bind(self, binder: Binder, x: Tensor, angles: Tensor | None, cache: Cache, out: Tensor) -> list[Op]:
        qkv = binder.buffer("qkv", self._qkv.outputs)
        attended = binder.buffer("attended", self._heads.bounds[-1] * self._head_size)
        return [
            binder.linear(x, self._qkv, qkv),
            binder.kernels.rotate_and_cache(qkv, angles, cache),
            binder.kernels.attention(qkv, cache, self._heads, attended),
            binder.linear(attended, self._output, out),
            *self._ranks.sum(out),
        ]
