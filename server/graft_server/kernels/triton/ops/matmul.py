"""Rows times a matrix in Triton: dense or quantized, one for all rows or one for each expert.

The matrix is the left operand, since that is the one which tensor cores take from registers, and since a
tile needs more outputs than a decode step has rows. Where tiles are too few to fill the GPU, the inputs are
split among programs, and a second kernel adds up their parts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graft_server.kernels.triton.dtypes import triton_type
from graft_server.kernels.triton.ops.dequantize import dequantized_tile, layout_constants
from graft_server.kernels.triton.ops.routing import Routing
from graft_server.kernels.triton.tiles import MAX_EXPERTS, Tiles, cdiv
from graft_server.kernels.triton.weights import Matrices

LANES = tl.constexpr(MAX_EXPERTS)
# Tiles of rows that run side by side, and so share what they read in the L2 cache.
BAND = 8
PROGRAMS_PER_MULTIPROCESSOR = 2
# A split with fewer iterations would never fill its pipeline of loads.
MIN_ITERATIONS = 4


def matmul(
    x: Tensor, part: Matrices, bias: Tensor | None, out: Tensor, routing: Routing | None, tiles: Tiles
) -> None:
    """With a routing, `out` has a row for each pair, and x one for each pair or for each token."""
    rows, experts = len(out), len(part.values) if routing else 0
    tile = tiles.matmul(cdiv(rows, experts or 1), part.kind != "dense")
    x = in_stored_order(x, part, rows, routing, tiles)
    row_tiles = min(rows, rows // tile.rows + experts) if routing else cdiv(rows, tile.rows)
    band, column_tiles = min(BAND, row_tiles), cdiv(part.outputs, tile.columns)
    wanted = PROGRAMS_PER_MULTIPROCESSOR * tiles.multiprocessors // (row_tiles * column_tiles)
    share = max(MIN_ITERATIONS, cdiv(part.columns, max(1, wanted) * tile.depth)) * tile.depth
    splits = cdiv(part.columns, share)
    parts = out if splits == 1 else out.new_empty((splits * rows, part.outputs), dtype=torch.float32)
    no_indices = out.new_empty(0, dtype=torch.int32)
    _matmul[(cdiv(row_tiles, band) * band * column_tiles, splits)](
        *(x, x.stride(0), x.shape[1], rows // len(x), share),
        *(part.values, part.scales, part.zeros, part.code_values, part.columns, part.group_size),
        *((no_indices.view(torch.float32), -1) if bias is None else (bias, bias.stride(0))),
        *(parts, parts.stride(0), rows, part.outputs),
        *((routing.counts, routing.members, routing.num_tokens) if routing else (no_indices, no_indices, 0)),
        *(experts, band, triton_type(tiles.dtype)),
        **layout_constants(part, tile.depth),
        **tile.options,
    )
    if splits > 1:
        grid, shape = tiles.pointwise(*out.shape)
        _add_splits[grid](parts, splits, out, out.stride(0), *out.shape, **shape)


def in_stored_order(x: Tensor, part: Matrices, rows: int, routing: Routing | None, tiles: Tiles) -> Tensor:
    """And in the type that is multiplied."""
    if part.order is None:
        return x.to(tiles.dtype)
    out = x.new_empty((rows, part.order.shape[1]), dtype=tiles.dtype)
    grid, shape = tiles.pointwise(*out.shape)
    experts = (routing.experts, 1) if routing else (part.order, 0)
    _reorder[grid](x, x.shape[1], rows // len(x), part.order, *experts, out, *out.shape, **shape)
    return out


@triton.jit(do_not_specialize=["repeat", "has_experts", "rows"])
def _reorder(
    x: tl.tensor,
    inputs: tl.tensor,
    repeat: tl.tensor,
    order: tl.tensor,
    experts: tl.tensor,
    has_experts: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    expert = tl.load(experts + row, (row < rows) & (has_experts != 0), other=0).to(tl.int64)
    source = tl.load(order + expert * width + column, inside, other=0)
    value = tl.load(x + row // repeat * inputs + source, inside & (source < inputs), other=0.0).to(tl.float32)
    tl.store(out + row * width + column, value, inside)


@triton.jit(do_not_specialize=["repeat", "bias_stride", "rows", "tokens", "experts", "band"])
def _matmul(
    x: tl.tensor,
    x_stride: tl.tensor,
    inputs: tl.tensor,
    repeat: tl.tensor,
    share: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    code_values: tl.tensor,
    stored_columns: tl.tensor,
    group_size: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    band: tl.tensor,
    TYPE: tl.constexpr,
    KIND: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A negative `bias_stride` means no bias, and zero `experts` no routing. A split has its own rows."""
    column_tiles, split = (outputs + COLUMNS - 1) // COLUMNS, tl.program_id(1)
    tile = tl.program_id(0) // (band * column_tiles) * band + tl.program_id(0) % band
    output = tl.program_id(0) // band % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[:, None]

    expert, count = 0, rows
    if experts > 0:
        # Each expert has as many tiles as its members need, and the spare ones at the end have no expert.
        lane = tl.arange(0, LANES)
        own_tiles = (tl.load(counts + lane, lane < experts, other=0) + ROWS - 1) // ROWS
        is_before = tl.cumsum(own_tiles, 0) <= tile
        expert = tl.sum(is_before.to(tl.int32), 0)
        tile -= tl.sum(tl.where(is_before, own_tiles, 0), 0)
        count = tl.load(counts + expert, expert < experts, other=0)
    if tile * ROWS >= count:
        return
    place = tile * ROWS + tl.arange(0, ROWS)[None, :]
    has_row, has_output, wide_expert = place < count, output < outputs, tl.cast(expert, tl.int64)
    member = tl.load(members + wide_expert * tokens + place, has_row & (experts > 0), other=0)
    row = tl.where(experts > 0, member, place)

    x_rows = x + (row // repeat).to(tl.int64) * x_stride
    total = tl.full((COLUMNS, ROWS), 0.0, tl.float32)
    for first in range(split * share, tl.minimum(stored_columns, (split + 1) * share), DEPTH):
        column = first + tl.arange(0, DEPTH)
        right = tl.load(x_rows + column[:, None], has_row & (column[:, None] < inputs), other=0.0)
        if KIND == "dense":
            line = values + (wide_expert * outputs + output) * stored_columns
            left = tl.load(line + column[None, :], has_output & (column[None, :] < stored_columns), other=0.0)
        else:
            left = dequantized_tile(
                values, scales, zeros, code_values, wide_expert, output, has_output, outputs, first,
                stored_columns, group_size, KIND, RUN, COLUMNS, DEPTH,
            ).to(TYPE)  # fmt: skip
        total = tl.dot(left, right, total, input_precision="ieee")

    has_bias = has_output & (bias_stride >= 0) & (split == 0)
    total += tl.load(bias + wide_expert * bias_stride + output, has_bias, other=0.0)
    tl.store(out + (split * rows + row).to(tl.int64) * out_stride + output, total, has_row & has_output)


@triton.jit(do_not_specialize=["splits", "rows"])
def _add_splits(
    parts: tl.tensor,
    splits: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for split in range(splits):
        total += tl.load(parts + (split * rows + row) * width + column, inside, other=0.0)
    tl.store(out + row * out_stride + column, total, inside)
