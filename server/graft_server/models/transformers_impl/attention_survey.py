"""Finds out whether paged attention can stand in for a model's own, by watching it at the context's end.

A warm-up's prompt is too short to show a window, or anything else that begins at a far position.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, cache_utils

from graft_server.models.transformers_impl.attention_interface import (
    WITH_MASKS,
    WITHOUT_MASKS,
    AttentionCall,
    attending_with,
)
from graft_server.models.transformers_impl.network import Network

TOKENS = 7
# The tensors beside queries, keys and values that paged attention takes, or can do without.
KNOWN_TENSORS = ("s_aux", "position_ids", "position_embeddings", "cache_position")


class UnpageableError(Exception):
    """Its message completes "Paged attention does not fit this model, because"."""


@dataclass(frozen=True)
class AttentionLayer:
    """One call of a pass. A model that loops over its layers has more of these than modules."""

    heads: int
    kv_heads: int
    # Values of another size than the keys are padded to the wider.
    head_size: int
    scale: float
    window: int | None
    soft_cap: float | None


class _LongCache(DynamicCache):
    """Claims a long past, and holds nothing."""

    def __init__(self, config: Any, length: int) -> None:
        super().__init__(config=config)
        self._length = length

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._length + query_length, 0


def survey_attention(network: Network, cache: Any, max_positions: int) -> tuple[AttentionLayer, ...]:
    """`cache` is one that the model has filled itself."""
    cache = getattr(cache, "self_attention_cache", cache)
    plain = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer, cache_utils.DummyLayer
    if type(cache) is not DynamicCache or any(type(each) not in plain for each in cache.layers):
        raise UnpageableError("its cache is not just keys and values")
    if not _calls(network, attention=WITH_MASKS):
        raise UnpageableError("its attention does not go through transformers' AttentionInterface")
    start = max_positions - TOKENS
    positions = list(range(start, max_positions))
    long_cache = _LongCache(network.model.config, start)
    cached = _calls(network, attention=WITH_MASKS, positions=positions, use_cache=True, cache=long_cache)
    packed = _calls(network, attention=WITHOUT_MASKS, positions=positions)
    if len(cached) != len(packed) or not all(map(_same_inputs, cached, packed)):
        raise UnpageableError("it takes positions from the length of its cache")
    if any(call.mask is not None for call in packed):
        raise UnpageableError("it makes a mask of its own")
    return tuple(_layer(call, start) for call in cached)


def _calls(network: Network, **options: Any) -> list[AttentionCall]:
    calls = []

    def record(call: AttentionCall) -> Tensor:
        calls.append(call)
        return torch.ones(1, call.query.shape[2], call.query.shape[1], call.value.shape[3])

    with attending_with(record):
        network.run(list(range(TOKENS)), **options)
    return calls


def _same_inputs(first: AttentionCall, second: AttentionCall) -> bool:
    return all(
        a.shape == b.shape and torch.allclose(a, b) for a, b in zip(first[:3], second[:3], strict=True)
    )


def _layer(call: AttentionCall, start: int) -> AttentionLayer:
    for name, option in call.options.items():
        if isinstance(option, Tensor | tuple | list) and name not in KNOWN_TENSORS:
            raise UnpageableError(f"its attention takes {name}")
    (_, heads, _, key_size), (_, kv_heads, _, value_size) = call.query.shape, call.value.shape
    shapes = [tuple(each.shape[:3]) for each in call[:3]]
    if shapes != [(1, heads, TOKENS), *[(1, kv_heads, TOKENS)] * 2] or heads % kv_heads:
        raise UnpageableError("its keys and values are not one for each token")
    scale = call.options.get("scaling")
    return AttentionLayer(
        heads,
        kv_heads,
        max(key_size, value_size),
        key_size**-0.5 if scale is None else float(scale),
        _window(call.mask, start),
        call.options.get("softcap"),
    )


def _window(mask: Any, start: int) -> int | None:
    end = start + TOKENS
    if isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape == (1, 1, TOKENS, end):
        window = int(mask[0, 0, -1].sum())
        queries, keys = torch.arange(start, end)[:, None], torch.arange(end)
        if torch.equal(mask[0, 0], (keys <= queries) & (keys > queries - window)):
            return window if window < end else None
    raise UnpageableError("its mask is neither causal nor a sliding window")
