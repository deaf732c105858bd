"""How much work each program of a kernel takes. Fixed tables: tuning at run time would stall steps."""

from dataclasses import dataclass, field

import torch

from graft_server.kernels.interface import ActivationDtypes
from graft_server.kernels.triton.tuning import Tile, Tuning

# The fewest rows that a tensor core multiplies.
MIN_ROWS = 16
MAX_EXPERTS = 512
# DeepSeek's latent and the features that rotate.
MAX_HEAD_SIZE = 576
# With this much shared memory for a block, loads run one stage further ahead.
LARGE_SHARED_MEMORY = 160 * 1024


# Triton's own two take several microseconds a call, since kernels can call them too.
def cdiv(size: int, piece: int) -> int:
    return -(-size // piece)


def next_power_of_2(size: int) -> int:
    return 1 << max(0, size - 1).bit_length()


@dataclass(frozen=True)
class Tiles:
    dtype: torch.dtype
    shared_memory: int
    # Triton's interpreter pays for each program and hardly for its size, so there tiles grow with the job.
    interpreted: bool = False
    # Whether Triton can use them. Before sm_80 only cuBLAS and torch can.
    tensor_cores: bool = True
    multiprocessors: int = 1
    tuning: Tuning = field(default_factory=Tuning)

    @property
    def activation_dtypes(self) -> ActivationDtypes:
        """A matmul rounds its inputs anyway. Its outputs may lie outside float16's range."""
        return ActivationDtypes(self.dtype, self.dtype if self.dtype == torch.bfloat16 else torch.float32)

    @property
    def max_head_size(self) -> int:
        return MAX_HEAD_SIZE if self._is_fast else 256

    @property
    def max_fused_rows(self) -> int:
        return self.tuning.max_fused_rows if self._is_fast else MIN_ROWS

    @property
    def span_queries(self) -> int:
        """What a short span is filled up to. Without tensor cores, padding costs as much as queries do."""
        return MIN_ROWS if self._is_fast or self.interpreted else 4

    def rows(self, usual: int, needed: int) -> int:
        return max(usual, min(512, next_power_of_2(needed))) if self.interpreted else usual

    def pointwise(self, rows: int, width: int) -> tuple[tuple[int, int], dict[str, int]]:
        """The grid, and the kernel's shape."""
        height, columns = self.rows(1, rows), min(1024, next_power_of_2(width)) if self.interpreted else 1024
        return (cdiv(rows, height), cdiv(width, columns)), {"ROWS": height, "COLUMNS": columns}

    def matmul(self, rows: int, quantized: bool) -> Tile:
        """For about this many rows on each matrix."""
        if self.interpreted:
            return Tile(self.rows(MIN_ROWS, rows), 256, 128, 4, 1)
        if not self._is_fast:
            # Here a row of padding costs as much as a real one, and a large tile does not fit in registers.
            return Tile(1 if rows == 1 else 4 if rows <= 4 else MIN_ROWS, 128, 32, 4, 2)
        kind, stages = "quantized_matmul" if quantized else "matmul", 3 + self._has_room
        if rows <= MIN_ROWS:
            return self._tuned(f"{kind}/16", Tile(MIN_ROWS, 64, 128, 4, 4))
        if rows <= 64:
            return self._tuned(f"{kind}/64", Tile(64, 64, 128, 4, 3))
        return self._tuned(f"{kind}/128", Tile(128, 128, 64, 8, stages))

    def dequantize(self) -> Tile:
        return Tile(1, 256, 128, 4, 1) if self.interpreted else Tile(1, 32, 128, 4, 1)

    def lora_rows(self, tokens_per_adapter: int) -> int:
        return self.rows(64 if tokens_per_adapter >= 64 and self._is_fast else MIN_ROWS, tokens_per_adapter)

    def shrink(self, rows: int) -> Tile:
        if not self._is_fast:
            return Tile(rows, 16, 256 if self.interpreted else 64, 4, 2)
        return self._tuned(f"shrink/{rows}", Tile(rows, 16, 256 if rows == MIN_ROWS else 128, 4, 3))

    def expand(self, rows: int) -> Tile:
        if not self._is_fast:
            return Tile(rows, 256 if self.interpreted else 128, 16, 4, 1)
        default = Tile(rows, 256, 16, 4, 1) if rows == MIN_ROWS else Tile(rows, 128, 16, 8, 1)
        return self._tuned(f"expand/{rows}", default)

    def decode_attention(self, head_size: int, queries: int) -> Tile:
        """Queries by keys by features. `queries` counts each head of each token of a span."""
        tile = self._attention(head_size)
        if self.interpreted or self._is_fast:
            return self._tuned(f"decode_attention/{tile.depth}", tile)
        return tile._replace(rows=max(self.span_queries, next_power_of_2(queries)))

    def prefill_attention(self, head_size: int, queries: int) -> Tile:
        tile = self._attention(head_size)
        if self.interpreted:
            return tile._replace(rows=self.rows(MIN_ROWS, queries))
        if tile.depth > 256 or not self._is_fast:
            return tile
        return self._tuned(f"prefill_attention/{tile.depth}", tile._replace(rows=2 * tile.columns, warps=8))

    def _attention(self, head_size: int) -> Tile:
        features = max(64, next_power_of_2(head_size))
        if self.interpreted:
            return Tile(MIN_ROWS, 512, next_power_of_2(max(16, head_size)), 4, 1)
        if features > 256:
            # Even the smallest tiles of such a head fill the shared memory.
            return Tile(MIN_ROWS, MIN_ROWS, features, 8, 1)
        keys = 64 if features <= 128 else 32
        if not self._is_fast:
            return Tile(MIN_ROWS, keys // 2, features, 4, 1)
        return Tile(MIN_ROWS, keys, features, 4, 2 + self._has_room)

    @property
    def _is_fast(self) -> bool:
        """Whether `tl.dot` runs on tensor cores. They would round float32."""
        return self.tensor_cores and self.dtype.itemsize == 2

    @property
    def _has_room(self) -> bool:
        return self.shared_memory >= LARGE_SHARED_MEMORY

    def _tuned(self, name: str, default: Tile) -> Tile:
        return self.tuning.tiles.get(name, default) if self._is_fast else default
