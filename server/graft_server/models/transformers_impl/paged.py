"""The fast way: all requests in one packed pass, with Graft's paged attention in place of the model's."""

import math
from collections.abc import Sequence

from torch import Tensor

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import HEAD_PADDING, Adapter, AttentionConfig, Cache, Op
from graft_server.layers.binder import Binder, CachePlacement
from graft_server.models.transformers_impl.attention_interface import (
    WITHOUT_MASKS,
    AttentionCall,
    attending_with,
)
from graft_server.models.transformers_impl.attention_survey import AttentionLayer
from graft_server.models.transformers_impl.executor import LoadedNetwork
from graft_server.spec.cache_groups import CacheGroup


class PagedAttention:
    def __init__(self, binder: Binder, layer: AttentionLayer, cache: Cache) -> None:
        self._kernels, self._layer, self._cache = binder.kernels, layer, cache
        self._qkv = binder.buffer("qkv", (layer.heads + 2 * layer.kv_heads) * layer.head_size)
        self._attended = binder.buffer("attended", layer.heads * layer.head_size)
        self._op: Op | None = None

    def __call__(self, call: AttentionCall, network: LoadedNetwork) -> Tensor:
        layer, tokens = self._layer, call.query.shape[2]
        heads = self._qkv[:tokens].view(tokens, -1, layer.head_size)
        places = heads.split([layer.heads, layer.kv_heads, layer.kv_heads], dim=1)
        for place, given in zip(places, call[:3], strict=True):
            place[..., : given.shape[3]] = given[0].transpose(0, 1)
            if given.shape[3] < layer.head_size:
                place[..., given.shape[3] :] = 0
        # Only a call shows which parameter the sinks are.
        self._op = self._op or self._bind(call.options.get("s_aux"))
        self._op(network.weights.prepared(tokens))
        attended = self._attended[:tokens].view(1, tokens, layer.heads, layer.head_size)
        return attended[..., : call.value.shape[3]].clone()

    def _bind(self, sinks: Tensor | None) -> Op:
        layer, kernels = self._layer, self._kernels
        bounds = tuple(range(0, layer.heads + 1, layer.heads // layer.kv_heads))
        scores = () if sinks is None else tuple(sinks.flatten().tolist())
        config = AttentionConfig(bounds, layer.scale, layer.window, soft_cap=layer.soft_cap, sinks=scores)
        return kernels.sequence(
            [
                kernels.rope_and_cache(self._qkv, None, self._cache),
                kernels.attention(self._qkv, self._cache, config, self._attended),
            ]
        )


class PagedExecutor:
    def __init__(
        self,
        network: LoadedNetwork,
        binder: Binder,
        layers: Sequence[AttentionLayer],
        groups: Sequence[CacheGroup],
        kv_blocks: int,
    ) -> None:
        self._network = network
        shapes = {(each.kv_heads, each.head_size) for each in layers}
        widths = [heads * math.ceil(size / HEAD_PADDING) * HEAD_PADDING for heads, size in shapes]
        widest = (1, max(widths)) if len(shapes) > 1 else None
        placements = {
            layer: CachePlacement(kv_blocks * len(groups), memory, index, widest)
            for index, group in enumerate(groups)
            for memory, layer in enumerate(group.layers)
        }
        self._layers = [
            PagedAttention(
                binder, layer, binder.cache(placements[index], layer.kv_heads, layer.head_size, None)
            )
            for index, layer in enumerate(layers)
        ]

    def run(self, batch: ForwardBatch[Adapter]) -> Tensor:
        layers = iter(self._layers)
        with attending_with(lambda call: next(layers)(call, self._network)):
            return self._network.run(batch, attention=WITHOUT_MASKS, positions=batch.positions).states

    def drop_state(self, slot: int) -> None:
        """The router frees the blocks."""
