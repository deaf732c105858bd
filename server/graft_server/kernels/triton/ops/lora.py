"""LoRA for a mixed batch, in two launches (shrink and expand) for a fused projection.

A program takes a group of one adapter's tokens, on one expert, and loops over that adapter's own rank.
Where groups are few, shrinking splits the inputs among programs, and expanding adds up their parts:
no sum is atomic, so results repeat.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graft_server.kernels.triton.adapter import (
    GAINS,
    MAX_SLICES,
    RANK,
    SCALE,
    UNIT,
    A,
    B,
    entry_of,
    tensor_at,
)
from graft_server.kernels.triton.batch import TritonBatch
from graft_server.kernels.triton.dtypes import triton_type
from graft_server.kernels.triton.ops.routing import Routing
from graft_server.kernels.triton.tables import COUNT, FIRST, GROUP_ADAPTER, GROUP_NUM_MODULES, GROUP_WORDS
from graft_server.kernels.triton.tiles import MIN_ROWS, cdiv
from graft_server.kernels.triton.weights import DeviceWeight

MAX_SPLITS = tl.constexpr(8)
# Enough to keep every core of a large GPU busy.
WANTED_PROGRAMS = 1024
# For the float32 values between the two launches. The profile run has no adapter, so they must fit in the
# memory plan's margin. A rank that is too high for that, as a replaced projection's, takes several rounds.
MAX_SCRATCH_BYTES = 64 * 2**20


def add_lora(
    x: Tensor, weight: DeviceWeight, out: Tensor, batch: TritonBatch, routing: Routing | None
) -> None:
    tiles, slices, inputs = batch.shared.tiles, len(weight.widths), x.shape[1]
    rows, top_k = tiles.lora_rows(batch.tokens_per_adapter), routing.top_k if routing else 1
    shrink, expand = tiles.shrink(rows), tiles.expand(rows)
    # In a prefill, a group has enough tokens to fill most of a tile on each expert.
    groups = batch.groups(rows if rows == MIN_ROWS else max(rows, 3 * rows * weight.experts // (4 * top_k)))
    programs = len(groups) * weight.experts

    rank = max(1, batch.rank_within(range(weight.module_id, weight.module_id + weight.experts)))
    room = max(1, MAX_SCRATCH_BYTES // (len(out) * slices * MIN_ROWS * 4)) * MIN_ROWS
    rank_room = min(room, cdiv(rank, MIN_ROWS) * MIN_ROWS)
    busy = min(programs, len(out)) * slices
    splits = max(1, min(MAX_SPLITS.value, WANTED_PROGRAMS // busy, room // rank_room))
    share = cdiv(inputs, splits * shrink.depth) * shrink.depth
    splits = cdiv(inputs, share)
    parts = x.new_empty((len(out), slices, splits, rank_room), dtype=torch.float32)

    no_indices = parts.view(torch.int32)
    members = (routing.members, routing.members_before) if routing else (no_indices, no_indices)
    work = groups, batch.tables.by_adapter, *members, batch.num_tokens, weight.experts if routing else 0
    widths = [*weight.widths, *[0] * (MAX_SLICES.value - slices)]
    column_tiles = sum(cdiv(width, expand.columns) for width in widths)
    for low_rank in range(0, rank, rank_room):
        shared = *work, weight.module_id, parts, slices, splits, low_rank, rank_room, triton_type(tiles.dtype)
        _shrink[(programs, slices, splits)](
            x, x.stride(0), inputs, len(out) // len(x), share, *shared, **shrink.options
        )
        _expand[(programs, column_tiles)](out, out.stride(0), *widths, *shared, **expand.options)


@triton.jit
def _find_work(
    groups: tl.tensor,
    members_before: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    first_module_id: tl.tensor,
    part: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The adapter's address, its entry, whether there is work, and the bounds of that for `_rows`."""
    expert = tl.program_id(0) % tl.maximum(experts, 1)
    group = groups + (tl.program_id(0) // tl.maximum(experts, 1)).to(tl.int64) * GROUP_WORDS
    address, num_modules = tl.load(group + GROUP_ADAPTER), tl.load(group + GROUP_NUM_MODULES)
    low = tl.load(group + FIRST).to(tl.int32)
    high = low + tl.load(group + COUNT).to(tl.int32)
    if experts > 0:
        before = members_before + expert * (tokens + 1)
        low, high = expert * tokens + tl.load(before + low), expert * tokens + tl.load(before + high)
    module_id = first_module_id + expert
    return address, entry_of(address, module_id, part), (module_id < num_modules) & (low < high), low, high


@triton.jit
def _rows(
    by_adapter: tl.tensor,
    members: tl.tensor,
    experts: tl.tensor,
    first: tl.tensor,
    high: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Of `out`, padded with -1."""
    place = first + tl.arange(0, ROWS)[:, None]
    token = tl.load(by_adapter + place, (place < high) & (experts == 0), other=-1)
    return tl.maximum(token, tl.load(members + place, (place < high) & (experts > 0), other=-1).to(tl.int64))


@triton.jit(do_not_specialize=["repeat", "tokens", "experts", "module_id", "slices", "splits"])
def _shrink(
    x: tl.tensor,
    x_stride: tl.tensor,
    inputs: tl.tensor,
    repeat: tl.tensor,
    share: tl.tensor,
    groups: tl.tensor,
    by_adapter: tl.tensor,
    members: tl.tensor,
    members_before: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    module_id: tl.tensor,
    parts: tl.tensor,
    slices: tl.tensor,
    splits: tl.tensor,
    low_rank: tl.tensor,
    rank_room: tl.tensor,
    TYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    part, split = tl.program_id(1), tl.program_id(2)
    address, entry, has_work, low, high = _find_work(groups, members_before, tokens, experts, module_id, part)
    rank, a_at = tl.load(entry + RANK, has_work, other=0), tl.load(entry + A, has_work, other=0)
    if rank <= low_rank:
        return
    # Not `tensor_at`: Triton 3.6 drops a hint on a helper's result, and then loads two bytes at a time.
    a = tl.multiple_of((address + a_at.to(tl.int64) * UNIT).to(tl.pointer_type(TYPE)), UNIT)
    end = tl.minimum(inputs, (split + 1) * share)
    for first_row in range(low, high, ROWS):
        row = _rows(by_adapter, members, experts, first_row, high, ROWS)
        x_rows = x + (row.to(tl.int32) // repeat).to(tl.int64) * x_stride
        own_parts = parts + ((row * slices + part) * splits + split) * rank_room - low_rank
        for first_rank in range(low_rank, tl.minimum(rank, low_rank + rank_room), COLUMNS):
            ranks = first_rank + tl.arange(0, COLUMNS)
            a_rows = a + ranks.to(tl.int64)[:, None] * inputs
            total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
            for first in range(split * share, end, DEPTH):
                column = first + tl.arange(0, DEPTH)[None, :]
                left = tl.load(x_rows + column, (row >= 0) & (column < inputs), other=0.0)
                right = tl.load(a_rows + column, (ranks[:, None] < rank) & (column < inputs), other=0.0)
                total = tl.dot(left.to(TYPE), tl.trans(right), total, input_precision="ieee")
            tl.store(own_parts + ranks[None, :], total, row >= 0)


@triton.jit(do_not_specialize=["tokens", "experts", "module_id", "slices", "splits"])
def _expand(
    out: tl.tensor,
    out_stride: tl.tensor,
    first_width: tl.tensor,
    second_width: tl.tensor,
    third_width: tl.tensor,
    groups: tl.tensor,
    by_adapter: tl.tensor,
    members: tl.tensor,
    members_before: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    module_id: tl.tensor,
    parts: tl.tensor,
    slices: tl.tensor,
    splits: tl.tensor,
    low_rank: tl.tensor,
    rank_room: tl.tensor,
    TYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile = tl.program_id(1)
    second_tile = (first_width + COLUMNS - 1) // COLUMNS
    third_tile = second_tile + (second_width + COLUMNS - 1) // COLUMNS
    in_first, in_second = tile < second_tile, tile < third_tile
    part = tl.where(in_first, 0, tl.where(in_second, 1, 2))
    width = tl.where(in_first, first_width, tl.where(in_second, second_width, third_width))
    start = tl.where(in_first, 0, tl.where(in_second, first_width, first_width + second_width))
    tile -= tl.where(in_first, 0, tl.where(in_second, second_tile, third_tile))

    address, entry, has_work, low, high = _find_work(groups, members_before, tokens, experts, module_id, part)
    rank, gains_at = tl.load(entry + RANK, has_work, other=0), tl.load(entry + GAINS, has_work, other=0)
    b_at = tl.load(entry + B, has_work, other=0)
    scale = tl.load(entry + SCALE, has_work, other=0).to(tl.float32, bitcast=True)
    # The gains apply once, in the round that ends the adapter's rank.
    last_rank = tl.maximum(rank, 1) - 1
    gains_at = tl.where((low_rank <= last_rank) & (last_rank < low_rank + rank_room), gains_at, 0)
    if (rank <= low_rank) & (gains_at == 0):
        return

    b = tl.multiple_of((address + b_at.to(tl.int64) * UNIT).to(tl.pointer_type(TYPE)), UNIT)
    column, split = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, MAX_SPLITS)[:, None, None]
    gains, has_gain = tensor_at(address, gains_at, tl.float32) + column, (gains_at > 0) & (column < width)
    for first_row in range(low, high, ROWS):
        row = _rows(by_adapter, members, experts, first_row, high, ROWS)
        results, inside = out + row * out_stride + start + column, (row >= 0) & (column < width)
        y = tl.load(results, inside, other=0.0)
        own_parts = parts + ((row[None, :, :] * slices + part) * splits + split) * rank_room - low_rank
        has_part = (row[None, :, :] >= 0) & (split < splits)
        total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
        for first_rank in range(low_rank, tl.minimum(rank, low_rank + rank_room), DEPTH):
            ranks = first_rank + tl.arange(0, DEPTH)
            shrunk = tl.sum(tl.load(own_parts + ranks[None, None, :], has_part, other=0.0), 0)
            b_rows = b + ranks.to(tl.int64)[:, None] * width
            right = tl.load(b_rows + column, (ranks[:, None] < rank) & (column < width), other=0.0)
            total = tl.dot(shrunk.to(TYPE), right, total, input_precision="ieee")
        total = y.to(tl.float32) + scale * total
        if gains_at > 0:
            total = total * tl.load(gains, has_gain, other=1.0) + tl.load(gains + width, has_gain, other=0.0)
        tl.store(results, total, inside)
