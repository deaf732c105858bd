"""Keeps each sequence's block table on the device, so that a step uploads only its new blocks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graft_server.kernels.batch import BlockTables

MIN_ENTRIES = 2**18
# Beyond twice its length, so that a table seldom moves.
SPARE_BLOCKS = 16


class _Place(NamedTuple):
    # Held so that no other object takes its id.
    tables: BlockTables
    first: int
    capacity: int


class BlockUpdate(NamedTuple):
    """A row's table is [blocks, cache groups], so that one address serves all of its groups."""

    memory: Tensor
    # For each row, where its table starts in `memory`.
    firsts: list[int]
    # What must be written there before the step.
    indices: np.ndarray
    blocks: np.ndarray


class DeviceBlockTables:
    """Nobody tells it when a sequence ends. Once its memory is full, it starts anew with the live ones."""

    def __init__(self, device: torch.device) -> None:
        self._memory = torch.empty(0, dtype=torch.int64, device=device)
        self._used = self._groups = 0
        # Both by the id of a sequence's tables. The second counts the blocks that are on the device.
        self._places: dict[int, _Place] = {}
        self._lengths: dict[int, int] = {}

    def update(self, rows: Sequence[BlockTables], lengths: list[int], groups: int) -> BlockUpdate:
        keys, written = list(map(id, rows)), self._lengths
        changed = [row for row, key in enumerate(keys) if written.get(key) != lengths[row]]
        wanted = groups * sum(
            _capacity(lengths[row]) for row in changed if self._moves(keys[row], lengths[row])
        )
        if groups != self._groups or self._used + wanted > len(self._memory):
            self._start_anew(groups * sum(map(_capacity, lengths)), groups)
            changed = list(range(len(rows)))
        indices: list[int] = []
        blocks: list[int] = []
        for row in changed:
            key, length = keys[row], lengths[row]
            if self._moves(key, length):
                self._places[key], written[key] = _Place(rows[row], self._used, _capacity(length)), 0
                self._used += groups * _capacity(length)
            first, start = self._places[key].first, written[key]
            for group in range(groups):
                indices += range(first + start * groups + group, first + length * groups, groups)
                blocks += rows[row][group][start:]
            written[key] = length
        places = self._places
        firsts = [places[key].first for key in keys]
        return BlockUpdate(self._memory, firsts, np.array(indices, np.int64), np.array(blocks, np.int64))

    def _moves(self, key: int, length: int) -> bool:
        return key not in self._places or length > self._places[key].capacity

    def _start_anew(self, live_entries: int, groups: int) -> None:
        """In other memory, since a batch that was prepared earlier may still point into the old."""
        self._memory = self._memory.new_empty(max(MIN_ENTRIES, 3 * live_entries))
        self._used, self._groups = 0, groups
        self._places.clear()
        self._lengths.clear()


def _capacity(length: int) -> int:
    return 2 * length + SPARE_BLOCKS
