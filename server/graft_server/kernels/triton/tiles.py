"""How much work each program of a kernel takes. Fixed tables: tuning at run time would stall steps."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

# The fewest rows that a tensor core multiplies.
MIN_ROWS = 16
MAX_EXPERTS = 512
# DeepSeek's latent and the features that rotate.
MAX_HEAD_SIZE = 576
# With this much shared memory for a block, loads run one stage further ahead.
LARGE_SHARED_MEMORY = 160 * 1024


class Tile(NamedTuple):
    rows: int
    columns: int
    # The length of the sum in one iteration of the loop.
    depth: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        shape = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return shape | {"num_warps": self.warps, "num_stages": self.stages}


@dataclass(frozen=True)
class Tiles:
    dtype: torch.dtype
    shared_memory: int
    # Triton's interpreter pays for each program and hardly for its size, so there tiles grow with the job.
    interpreted: bool = False

    def rows(self, usual: int, needed: int) -> int:
        return max(usual, min(512, next_power_of_2(needed))) if self.interpreted else usual

    def pointwise(self, rows: int, width: int) -> tuple[tuple[int, int], dict[str, int]]:
        """The grid, and the kernel's shape."""
        height, columns = self.rows(1, rows), min(1024, next_power_of_2(width)) if self.interpreted else 1024
        return (cdiv(rows, height), cdiv(width, columns)), {"ROWS": height, "COLUMNS": columns}

    def matmul(self, rows: int) -> Tile:
        """For about this many rows on each matrix. Few rows get narrow tiles, so that every core reads."""
        if self.interpreted:
            return Tile(self.rows(MIN_ROWS, rows), 256, 128, 4, 1)
        if rows <= MIN_ROWS:
            return self._sized(MIN_ROWS, 32, 256, warps=4)
        if self.dtype == torch.float32:
            # Without tensor cores, a larger tile does not fit in registers.
            return self._sized(32, 64, 64, warps=4)
        return self._sized(64, 64, 128, warps=4) if rows <= 128 else self._sized(128, 128, 64, warps=8)

    def shrink(self, rows: int) -> Tile:
        return self._sized(rows, 16, 256, warps=4)

    def expand(self, rows: int) -> Tile:
        return Tile(rows, 256, 16, 4, 1)

    def attention(self, head_size: int, queries: int) -> Tile:
        """Queries by keys by features. `queries` counts each head of each token."""
        features = max(64, next_power_of_2(head_size))
        if self.interpreted:
            return Tile(self.rows(MIN_ROWS, queries), 512, next_power_of_2(max(16, head_size)), 4, 1)
        if features > 256:
            # Even the smallest tiles of such a head fill the shared memory.
            return Tile(MIN_ROWS, MIN_ROWS, features, 8, 1)
        wide = features * self.dtype.itemsize // 256
        keys, stages = 64 // max(1, wide), 2 + (self.shared_memory >= LARGE_SHARED_MEMORY)
        if queries <= MIN_ROWS:
            return Tile(MIN_ROWS, keys, features, 4, stages)
        return Tile(2 * keys, keys, features, 8, stages)

    def _sized(self, rows: int, columns: int, depth: int, warps: int) -> Tile:
        return Tile(
            rows,
            columns,
            depth * 2 // self.dtype.itemsize,
            warps,
            3 + (self.shared_memory >= LARGE_SHARED_MEMORY),
        )
