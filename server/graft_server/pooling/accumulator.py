"""Pools a prompt's hidden states as they come, chunk by chunk."""

import torch
from torch import Tensor

from graft_server.pooling.pooler import Pooler


class PoolingAccumulator:
    """Reduces tiles at fixed positions, so the result has the same bits in any chunks.

    Between chunks it holds less than one tile.
    """

    def __init__(
        self, pooler: Pooler, prompt_length: int, tile_tokens: int, instruction_length: int = 0
    ) -> None:
        self._pooler, self._length, self._tile_tokens = pooler, prompt_length, tile_tokens
        # Token ids may come without the instruction, and be shorter than it.
        self._first = 0 if pooler.include_instruction else min(instruction_length, prompt_length - 1)
        self._seen = 0
        self._unreduced: Tensor | None = None
        self._totals: dict[str, Tensor] = {}
        self._token_outputs: list[Tensor] = []

    def add(self, states: Tensor) -> None:
        """Takes those of the prompt's next tokens."""
        count, skipped = states.shape[0], self._first - self._seen
        self._seen += count
        if skipped > 0:
            states = states[skipped:]
        if self._unreduced is not None:
            states = torch.cat([self._unreduced, states])
        count = states.shape[0]
        ready = count - (0 if self._seen == self._length else count % self._tile_tokens)
        for first in range(0, ready, self._tile_tokens):
            tile = states if count <= self._tile_tokens else states[first : first + self._tile_tokens]
            self._add_tile(tile, self._seen - count + first)
        self._unreduced = states[ready:].clone() if ready < count else None

    def output(self) -> Tensor:
        if not self._pooler.modes:
            return torch.cat(self._token_outputs).flatten()
        vectors = [self._pooled(mode) for mode in self._pooler.modes]
        return self._pooler.project(vectors[0] if len(vectors) == 1 else torch.cat(vectors))

    def _add_tile(self, tile: Tensor, position: int) -> None:
        if not self._pooler.modes:
            # A copy, since the next step overwrites the states, and a matmul's bits may depend on alignment.
            self._token_outputs.append(self._pooler.project(tile.clone()))
        for mode in set(self._pooler.modes):
            self._totals[mode] = _reduce(mode, self._totals.get(mode), tile, position)

    def _pooled(self, mode: str) -> Tensor:
        total, count = self._totals[mode], self._length - self._first
        if mode == "weightedmean":
            return total / _weights(self._first, self._length, total).sum()
        divisors: dict[str, float] = {"mean": count, "mean_sqrt_len_tokens": count**0.5}
        return total / divisors[mode] if mode in divisors else total


def _reduce(mode: str, total: Tensor | None, tile: Tensor, position: int) -> Tensor:
    """`total` is that of the tiles before this one, if there are any."""
    if mode == "cls":
        return tile[0].clone() if total is None else total
    if mode == "lasttoken":
        return tile[-1].clone()
    if mode == "max":
        return tile.amax(0) if total is None else torch.maximum(total, tile.amax(0))
    if mode == "weightedmean":
        tile = tile * _weights(position, position + len(tile), tile)
    return tile.sum(0) if total is None else total + tile.sum(0)


def _weights(start: int, end: int, like: Tensor) -> Tensor:
    return torch.arange(start + 1, end + 1, dtype=like.dtype, device=like.device)[:, None]
