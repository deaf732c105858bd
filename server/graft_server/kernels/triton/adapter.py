"""An adapter as one buffer that begins with its own directory.

Kernels get its address with each step and look up the rest, so one launch serves any mix of
adapters, and a graph stays valid when they change. The directory is int32 words: a header, then an
entry for each slice of each module. Offsets count units of 16 bytes, and zero means none.
"""

import logging
import math
import weakref
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import Self

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from graft_server.kernels.interface import AdapterTensors, LoraWeights, TokenRows

logger = logging.getLogger(__name__)

UNIT = tl.constexpr(16)
MAX_SLICES = tl.constexpr(3)
# The header tells of the embedding's own rows: a map from a token to its row or -1, and the rows.
MAP_LENGTH, MAP, OWN_ROWS, HEADER_WORDS = map(tl.constexpr, range(4))
# A is [rank, inputs] and B is [rank, outputs]. The float32 gains are followed by the shifts.
RANK, A, B, GAINS, SCALE, A_ROWS, A_COLUMNS, OUTPUTS, ENTRY_WORDS = map(tl.constexpr, range(9))


@triton.jit
def entry_of(address: tl.tensor, module_id: tl.tensor, part: tl.tensor) -> tl.tensor:
    return (
        address.to(tl.pointer_type(tl.int32)) + HEADER_WORDS + (module_id * MAX_SLICES + part) * ENTRY_WORDS
    )


@triton.jit
def tensor_at(address: tl.tensor, offset: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return (address + offset.to(tl.int64) * UNIT).to(tl.pointer_type(TYPE))


class FlatAdapter:
    def __init__(self, source: AdapterTensors, dtype: torch.dtype, pinned: bool) -> None:
        self.num_modules = max(source.loras, default=0) + 1
        # Bit n is set if it changes module n.
        self.module_mask = sum(1 << module_id for module_id in source.loras)
        # Set while its copy to the device may still be running.
        self.arrival: torch.cuda.Event | None = None
        self._dtype = dtype

        entry_words = self.num_modules * MAX_SLICES.value * ENTRY_WORDS.value
        directory = np.zeros(HEADER_WORDS.value + entry_words, np.int32)
        parts = _Parts()
        parts.add(torch.from_numpy(directory), torch.int32)
        entries = directory[HEADER_WORDS.value :].reshape(self.num_modules, MAX_SLICES.value, -1)
        for module_id, slices in source.loras.items():
            for entry, lora in ((entries[module_id, at], each) for at, each in enumerate(slices) if each):
                gains = 0
                if lora.gain is not None and lora.shift is not None:
                    gains = parts.add(torch.cat([lora.gain, lora.shift]), torch.float32)
                places = parts.add(lora.a, dtype), parts.add(lora.b.T, dtype), gains
                scale = np.float32(lora.scale).view(np.int32)
                entry[:] = lora.b.shape[1], *places, scale, *lora.a.shape, len(lora.b)
        self._entries, self._embedding = entries, None
        if own := source.embedding:
            offsets = parts.add(_row_map(own), torch.int32), parts.add(own.rows, dtype)
            directory[: HEADER_WORDS.value] = own.ids[-1] + 1, *offsets
            self._embedding = own.ids, offsets[1], own.rows.shape
        self._head = source.head and (
            parts.add(torch.tensor(source.head.ids), torch.int64),
            parts.add(source.head.rows, dtype),
            source.head.rows.shape,
        )
        self.module_ranks = entries[..., RANK.value].max(1)
        self.rank = int(self.module_ranks.max())
        self.uneven = source.uneven
        self.nbytes = parts.nbytes
        self.buffer = torch.empty(parts.nbytes, dtype=torch.uint8, pin_memory=pinned)
        for offset, tensor, stored_as in parts:
            self._view(offset, stored_as, tensor.shape).copy_(tensor)

    def on(self, device: torch.device, side: torch.cuda.Stream | None) -> Self:
        """The copy runs on the side stream, and only a step that uses the adapter waits for it."""
        moved = copy(self)
        if side is None:
            moved.buffer = self.buffer.to(device)
            return moved
        try:
            with torch.cuda.stream(side):
                moved.buffer = self.buffer.to(device, non_blocking=True)
        except torch.OutOfMemoryError:
            logger.warning(
                "The GPU has no room for an adapter, so it is read from host memory, which is slow. "
                "Lower --memory-wiggle-room or --adapter-memory-fraction."
            )
            # Pinned memory has the same address on the GPU.
            weakref.finalize(moved, _release_after_steps, self.buffer, device).atexit = False
            return moved
        moved.arrival = side.record_event()
        # Once it is evicted, its memory must outlast the steps that are still running.
        moved.buffer.record_stream(torch.cuda.current_stream(device))
        return moved

    def address(self) -> int:
        """For work that is launched after this call."""
        if self.arrival:
            self.arrival.wait()
            self.arrival = None
        return self.buffer.data_ptr()

    def head_rows(self) -> tuple[Tensor, Tensor] | None:
        """The ids for which it has rows of its own, and those rows."""
        if not self._head:
            return None
        self.address()
        ids, rows, shape = self._head
        return self._view(ids, torch.int64, shape[:1]), self._view(rows, self._dtype, shape)

    @cached_property
    def tensors(self) -> AdapterTensors:
        """Views of the buffer for the reference's kernels, without the head's rows."""
        modules = np.flatnonzero(self._entries[..., A.value].any(1)).tolist()
        loras = {module: list(map(self._lora, self._entries[module].tolist())) for module in modules}
        for slices in loras.values():
            while not slices[-1]:
                slices.pop()
        if not self._embedding:
            return AdapterTensors(loras)
        ids, rows, shape = self._embedding
        return AdapterTensors(loras, TokenRows(ids, self._view(rows, self._dtype, shape)))

    def _lora(self, entry: list[int]) -> LoraWeights | None:
        rank, a, b, gains, scale, a_rows, a_columns, outputs = entry
        if not a:
            return None
        gain, shift = self._view(gains, torch.float32, (2, outputs)).unbind() if gains else (None, None)
        matrices = (
            self._view(a, self._dtype, (a_rows, a_columns)),
            self._view(b, self._dtype, (rank, outputs)).T,
        )
        return LoraWeights(*matrices, float(np.int32(scale).view(np.float32)), gain, shift)

    def _view(self, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        start = offset * UNIT.value
        return self.buffer[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(*shape)


def _release_after_steps(buffer: Tensor, device: torch.device) -> None:
    """Holds the buffer until no step can be reading it."""
    torch.cuda.synchronize(device)


class _Parts:
    """Gives each tensor its offset, and one that several slices share only one."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._placed: dict[int, tuple[int, Tensor, torch.dtype]] = {}

    def add(self, tensor: Tensor, dtype: torch.dtype) -> int:
        if id(tensor) not in self._placed:
            self._placed[id(tensor)] = self.nbytes // UNIT.value, tensor, dtype
            self.nbytes += -(-tensor.numel() * dtype.itemsize // UNIT.value) * UNIT.value
        return self._placed[id(tensor)][0]

    def __iter__(self) -> Iterator[tuple[int, Tensor, torch.dtype]]:
        return iter(self._placed.values())


def _row_map(own: TokenRows) -> Tensor:
    rows = torch.full((own.ids[-1] + 1,), -1)
    rows[own.ids] = torch.arange(len(own.ids))
    return rows
