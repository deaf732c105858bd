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
    A,
    B,
    entry_of,
    tensor_at,
)
from graft_server.kernels.triton.batch import GROUP_ADAPTER, GROUP_NUM_MODULES, GROUP_TOKENS, TritonBatch
from graft_server.kernels.triton.dtypes import triton_type
from graft_server.kernels.triton.ops.routing import Routing
from graft_server.kernels.triton.weights import DeviceWeight

MAX_SPLITS = tl.constexpr(8)
# Enough to keep every core of a large GPU busy.
WANTED_PROGRAMS = 1024


def add_lora(
    x: Tensor, weight: DeviceWeight, out: Tensor, batch: TritonBatch, routing: Routing | None
) -> None:
    if not batch.module_mask & weight.module_mask:
        return
    groups, tiles, slices = batch.tables.groups, batch.shared.tiles, len(weight.widths)
    group_tokens, inputs = groups.shape[1] - GROUP_TOKENS.value, x.shape[1]
    shrink, expand = tiles.shrink(group_tokens), tiles.expand(group_tokens)
    busy = len(groups) * slices * (routing.top_k if routing else 1)
    splits = max(1, min(MAX_SPLITS.value, WANTED_PROGRAMS // busy))
    share = triton.cdiv(inputs, splits * shrink.depth) * shrink.depth
    splits, rank_room = triton.cdiv(inputs, share), triton.cdiv(max(1, batch.rank), 16) * 16
    parts = x.new_empty(len(out), slices, splits, rank_room)

    programs = len(groups) * weight.experts
    pairs = (routing.pairs, weight.experts) if routing else (parts.view(torch.int32), 0)
    shared = (groups, *pairs, weight.module_id, parts, slices, splits, rank_room, triton_type(tiles.dtype))
    _shrink[(programs, slices, splits)](
        x, x.stride(0), inputs, len(out) // len(x), share, *shared, **shrink.options
    )
    widths = [*weight.widths, *[0] * (MAX_SLICES.value - slices)]
    column_tiles = sum(triton.cdiv(width, expand.columns) for width in widths)
    _expand[(programs, column_tiles)](out, out.stride(0), *widths, *shared, **expand.options)


@triton.jit
def _find_work(
    groups: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    first_module_id: tl.tensor,
    part: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The adapter's address, its entry, whether there is work, and the rows of `out`, padded with -1."""
    expert = tl.program_id(0) % tl.maximum(experts, 1)
    group = groups + (tl.program_id(0) // tl.maximum(experts, 1)).to(tl.int64) * (GROUP_TOKENS + ROWS)
    address, num_modules = tl.load(group + GROUP_ADAPTER), tl.load(group + GROUP_NUM_MODULES)
    row = tl.load(group + GROUP_TOKENS + tl.arange(0, ROWS))
    if experts > 0:
        row = tl.load(pairs + row * experts + expert, row >= 0, other=-1).to(tl.int64)
    module_id = first_module_id + expert
    return (
        address,
        entry_of(address, module_id, part),
        (module_id < num_modules) & (tl.max(row, 0) >= 0),
        row[:, None],
    )


@triton.jit(do_not_specialize=["repeat", "experts", "module_id", "slices", "splits"])
def _shrink(
    x: tl.tensor,
    x_stride: tl.tensor,
    inputs: tl.tensor,
    repeat: tl.tensor,
    share: tl.tensor,
    groups: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    module_id: tl.tensor,
    parts: tl.tensor,
    slices: tl.tensor,
    splits: tl.tensor,
    rank_room: tl.tensor,
    TYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    part, split = tl.program_id(1), tl.program_id(2)
    address, entry, has_work, row = _find_work(groups, pairs, experts, module_id, part, ROWS)
    rank = tl.load(entry + RANK, has_work, other=0)
    a = tl.multiple_of(tensor_at(address, tl.load(entry + A, has_work, other=0), TYPE), 16)
    x_rows, end = x + row // repeat * x_stride, tl.minimum(inputs, (split + 1) * share)
    own_parts = parts + ((row * slices + part) * splits + split) * rank_room
    for first_rank in range(0, rank, COLUMNS):
        ranks = first_rank + tl.arange(0, COLUMNS)
        a_rows = a + ranks.to(tl.int64)[:, None] * inputs
        total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
        for first in range(split * share, end, DEPTH):
            column = first + tl.arange(0, DEPTH)[None, :]
            left = tl.load(x_rows + column, (row >= 0) & (column < inputs), other=0.0)
            right = tl.load(a_rows + column, (ranks[:, None] < rank) & (column < inputs), other=0.0)
            total = tl.dot(left.to(TYPE), tl.trans(right), total, input_precision="ieee")
        tl.store(own_parts + ranks[None, :], total, row >= 0)


@triton.jit(do_not_specialize=["experts", "module_id", "slices", "splits"])
def _expand(
    out: tl.tensor,
    out_stride: tl.tensor,
    first_width: tl.tensor,
    second_width: tl.tensor,
    third_width: tl.tensor,
    groups: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    module_id: tl.tensor,
    parts: tl.tensor,
    slices: tl.tensor,
    splits: tl.tensor,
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

    address, entry, has_work, row = _find_work(groups, pairs, experts, module_id, part, ROWS)
    rank, gains_at = tl.load(entry + RANK, has_work, other=0), tl.load(entry + GAINS, has_work, other=0)
    b = tl.multiple_of(tensor_at(address, tl.load(entry + B, has_work, other=0), TYPE), 16)
    scale = tl.load(entry + SCALE, has_work, other=0).to(tl.float32, bitcast=True)
    if (rank == 0) & (gains_at == 0):
        return

    column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    results, inside = out + row * out_stride + start + column, (row >= 0) & (column < width)
    y = tl.load(results, inside, other=0.0)
    split = tl.arange(0, MAX_SPLITS)[None, :, None]
    own_parts = parts + ((row[:, :, None] * slices + part) * splits + split) * rank_room
    has_part = (row[:, :, None] >= 0) & (split < splits)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for first_rank in range(0, rank, DEPTH):
        ranks = first_rank + tl.arange(0, DEPTH)
        shrunk = tl.sum(tl.load(own_parts + ranks[None, None, :], has_part, other=0.0), 1)
        b_rows = b + ranks.to(tl.int64)[:, None] * width
        right = tl.load(b_rows + column, (ranks[:, None] < rank) & (column < width), other=0.0)
        total = tl.dot(shrunk.to(TYPE), right, total, input_precision="ieee")

    gains, has_gain = tensor_at(address, gains_at, tl.float32) + column, (gains_at > 0) & (column < width)
    gain, shift = tl.load(gains, has_gain, other=1.0), tl.load(gains + width, has_gain, other=0.0)
    tl.store(results, gain * (y + scale * total) + shift, inside)
