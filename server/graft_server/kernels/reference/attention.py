"""Paged attention in tiles, with a running softmax."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from graft_server.kernels.interface import BLOCK_SIZE, AttentionConfig

TILE = 256


@dataclass
class CacheMemory:
    # Keys and values, each [slots, KV heads, head size]; a slot is block * BLOCK_SIZE + offset.
    halves: tuple[Tensor, ...]


@dataclass
class PagedCache:
    memory: CacheMemory
    # float32 [2, KV heads]: what the keys and the values are held divided by. Ones, unless they are FP8.
    scales: Tensor
    group: int = 0
    # KV heads and head size, if they are not the memory's. It then takes the start of each slot.
    shape: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        self.scales = self.scales.contiguous().to(self.keys.device)

    @property
    def keys(self) -> Tensor:
        return self._shaped(self.memory.halves[0])

    @property
    def values(self) -> Tensor:
        return self._shaped(self.memory.halves[1])

    @property
    def nbytes(self) -> int:
        return sum(half.nbytes for half in self.memory.halves)

    def view(self, group: int, scales: Tensor | None, shape: tuple[int, int] | None) -> "PagedCache":
        own = None if shape == self.keys.shape[1:] else shape
        unscaled = torch.ones(2, own[0]) if own else self.scales
        return PagedCache(self.memory, unscaled if scales is None else scales, group, own)

    def resize(self, blocks: int) -> None:
        """Forgets what it held. Its views and the ops that are bound to them follow; graphs do not."""
        keys = self.memory.halves[0]
        self.memory.halves = keys.new_empty(2, blocks * BLOCK_SIZE, *keys.shape[1:]).unbind()

    def _shaped(self, half: Tensor) -> Tensor:
        if not self.shape:
            return half
        return half.flatten(1)[:, : math.prod(self.shape)].view(len(half), *self.shape)


def apply_rope(heads: Tensor, cos_sin: Tensor, interleaved: bool) -> None:
    """Rotates [tokens, heads, features] in place."""
    cosine, sine = cos_sin[:, None].chunk(2, dim=-1)
    rotary = heads[..., : cos_sin.shape[1]]
    first, second = (rotary[..., ::2], rotary[..., 1::2]) if interleaved else rotary.chunk(2, dim=-1)
    first[:], second[:] = first * cosine - second * sine, second * cosine + first * sine


def saturating_cast(features: Tensor, dtype: torch.dtype) -> Tensor:
    """FP8 has no infinity, so it saturates."""
    largest = torch.finfo(dtype).max
    return (features.clamp(-largest, largest) if dtype.itemsize == 1 else features).to(dtype)


def attend(queries: Tensor, slots: Tensor, cache: PagedCache, config: AttentionConfig) -> Tensor:
    """Attention for a sequence's last tokens, given the slots of all of its tokens."""
    start = len(slots) - len(queries)
    tiles = [
        _attend_tile(queries[first : first + TILE], start + first, slots, cache, config)
        for first in range(0, len(queries), TILE)
    ]
    return torch.cat(tiles)


def _attend_tile(
    queries: Tensor, start: int, slots: Tensor, cache: PagedCache, config: AttentionConfig
) -> Tensor:
    device = queries.device
    kv_head = torch.repeat_interleave(torch.tensor(config.head_bounds).diff()).to(device)
    key_scales, value_scales = cache.scales[0, kv_head, None], cache.scales[1, kv_head, None]
    positions = torch.arange(start, start + len(queries), device=device)
    first_key = max(0, start + 1 - config.sliding_window) if config.sliding_window else 0
    end_key = start + len(queries) if config.causal else len(slots)

    # Finite, so that a tile with no visible key changes nothing.
    highest = queries.new_full((*queries.shape[:2], 1), torch.finfo(queries.dtype).min)
    total = torch.zeros_like(highest)
    if config.sinks:
        highest[:], total[:] = queries.new_tensor(config.sinks)[:, None], 1
    weighted = torch.zeros_like(queries)
    for first in range(first_key, end_key, TILE):
        key_positions = torch.arange(first, min(first + TILE, end_key), device=device)
        keys = cache.keys[slots[key_positions]][:, kv_head].float()
        values = cache.values[slots[key_positions]][:, kv_head].float()
        scores = torch.einsum("qhf,khf->qhk", queries, keys) * (config.scale * key_scales)
        if config.soft_cap:
            scores = config.soft_cap * (scores / config.soft_cap).tanh()
        distance = (positions[:, None] - key_positions)[:, None]
        if config.causal:
            scores = scores.masked_fill(distance < 0, -torch.inf)
        if config.sliding_window:
            scores = scores.masked_fill(distance.abs() >= config.sliding_window, -torch.inf)

        new_highest = torch.maximum(highest, scores.amax(dim=-1, keepdim=True))
        weights, decay = (scores - new_highest).exp(), (highest - new_highest).exp()
        total = total * decay + weights.sum(dim=-1, keepdim=True)
        weighted = weighted * decay + torch.einsum("qhk,khf->qhf", weights, values)
        highest = new_highest
    return weighted / total * value_scales
