"""Rows times a matrix: dense or quantized, one for all rows or one for each expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graft_server.kernels.quantized import GROUP_UNIT
from graft_server.kernels.triton.dtypes import from_fp8, triton_type
from graft_server.kernels.triton.ops.routing import Routing
from graft_server.kernels.triton.tiles import MAX_EXPERTS, MIN_ROWS, Tiles
from graft_server.kernels.triton.weights import DeviceWeight, Matrices

UNIT = tl.constexpr(GROUP_UNIT)
LANES = tl.constexpr(MAX_EXPERTS)
# Tiles of rows that run side by side, and so share what they read in the L2 cache.
BAND = 8
# Kinds that one branch of the kernel dequantizes alike.
KERNEL_KINDS = {
    "nf4": "table",
    "fp4": "table",
    "mxfp4": "table",
    "hqq4": "int4",
    "hqq3": "int3",
    "hqq2": "int2",
}


def matmul(x: Tensor, weight: DeviceWeight, out: Tensor, routing: Routing | None, tiles: Tiles) -> None:
    """With a routing, `out` has a row for each pair, and x one for each pair or for each token."""
    first = 0
    for part in weight.parts:
        columns = slice(first, first := first + part.outputs)
        bias = None if weight.bias is None else weight.bias[:, columns]
        if routing or part.kind != "dense" or len(x) <= MIN_ROWS or len(weight.parts) > 1:
            _launch(x, part, bias, out[:, columns], routing, tiles)
            continue
        cublas_matmul(x, part.values[0], out)
        if bias is not None:
            out += bias


def cublas_matmul(x: Tensor, matrix: Tensor, out: Tensor) -> None:
    """Where arithmetic sets the pace, cuBLAS knows each card better than one table of tiles could."""
    x = x.to(matrix.dtype)
    if x.is_cuda and x.dtype != out.dtype:
        torch.mm(x, matrix.T, out_dtype=out.dtype, out=out)
    else:
        torch.mm(x.float(), matrix.float().T, out=out)


def _launch(
    x: Tensor, part: Matrices, bias: Tensor | None, out: Tensor, routing: Routing | None, tiles: Tiles
) -> None:
    rows, experts = len(out), len(part.values) if routing else 0
    tile = tiles.matmul(triton.cdiv(rows, experts or 1))
    # Large tiles read x many times, so it is cast once. For small ones that would only add a launch.
    x_type = torch.float32 if tile.rows == MIN_ROWS else tiles.dtype
    x = x.to(x_type) if part.order is None else _in_stored_order(x, part.order, rows, routing, x_type, tiles)
    row_tiles = rows // tile.rows + min(experts, rows) if routing else triton.cdiv(rows, tile.rows)
    band = min(BAND, row_tiles)
    no_indices = out.view(torch.int32)
    _matmul[(triton.cdiv(row_tiles, band) * band * triton.cdiv(part.outputs, tile.columns),)](
        *(x, x.stride(0), x.shape[1], rows // len(x)),
        *(part.values, part.scales, part.zeros, part.code_values, part.columns, part.group_size),
        *((out, -1) if bias is None else (bias, bias.stride(0))),
        *(out, out.stride(0), rows, part.outputs),
        *((routing.counts, routing.members, len(routing.pairs)) if routing else (no_indices, no_indices, 0)),
        *(experts, band, KERNEL_KINDS.get(part.kind, part.kind), triton_type(tiles.dtype)),
        **tile.options,
    )


def _in_stored_order(
    x: Tensor, order: Tensor, rows: int, routing: Routing | None, dtype: torch.dtype, tiles: Tiles
) -> Tensor:
    out = x.new_empty((rows, order.shape[1]), dtype=dtype)
    grid, shape = tiles.pointwise(*out.shape)
    experts = (routing.experts, 1) if routing else (order, 0)
    _reorder[grid](x, x.shape[1], rows // len(x), order, *experts, out, *out.shape, **shape)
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
    value = tl.load(x + row // repeat * inputs + source, inside & (source < inputs), other=0.0)
    tl.store(out + row * width + column, value, inside)


@triton.jit(do_not_specialize=["repeat", "bias_stride", "rows", "tokens", "experts", "band"])
def _matmul(
    x: tl.tensor,
    x_stride: tl.tensor,
    inputs: tl.tensor,
    repeat: tl.tensor,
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
    KIND: tl.constexpr,
    TYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A negative `bias_stride` means no bias, and zero `experts` no routing."""
    column_tiles = (outputs + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0) // (band * column_tiles) * band + tl.program_id(0) % band
    output = tl.program_id(0) // band % column_tiles * COLUMNS + tl.arange(0, COLUMNS)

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
    place = tile * ROWS + tl.arange(0, ROWS)
    has_row, has_output = (place < count)[:, None], output < outputs
    wide_expert = tl.cast(expert, tl.int64)
    member = tl.load(members + wide_expert * tokens + place, (place < count) & (experts > 0), other=0)
    row = tl.where(experts > 0, member, place).to(tl.int64)[:, None]

    line = (wide_expert * outputs + output)[:, None]
    x_rows = x + row // repeat * x_stride
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for first in range(0, stored_columns, DEPTH):
        column = first + tl.arange(0, DEPTH)[None, :]
        left = tl.load(x_rows + column, has_row & (column < inputs), other=0.0)
        if KIND == "dense":
            inside = has_output[:, None] & (column < stored_columns)
            right = tl.load(values + line * stored_columns + column, inside, other=0.0)
        else:
            right = _dequantize(
                values, scales, zeros, code_values, line, has_output[:, None], first,
                stored_columns, group_size, KIND, COLUMNS, DEPTH,
            )  # fmt: skip
        total = tl.dot(left.to(TYPE), tl.trans(right.to(TYPE)), total, input_precision="ieee")

    total += tl.load(bias + wide_expert * bias_stride + output, has_output & (bias_stride >= 0), other=0.0)[
        None, :
    ]
    tl.store(out + row * out_stride + output[None, :], total, has_row & has_output[None, :])


@triton.jit
def _dequantize(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    code_values: tl.tensor,
    line: tl.tensor,
    has_line: tl.tensor,
    first: tl.tensor,
    stored_columns: tl.tensor,
    group_size: tl.tensor,
    KIND: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    if KIND == "int8" or KIND == "fp8":
        byte = first + tl.arange(0, DEPTH)[None, :]
        code = tl.load(codes + line * stored_columns + byte, has_line & (byte < stored_columns), other=0)
    elif KIND == "int2" or KIND == "int3":
        bits: tl.constexpr = 2 if KIND == "int2" else 3
        column = first + tl.arange(0, DEPTH)[None, :]
        byte, shift = column * bits // 8, column * bits % 8
        place, inside = (
            codes + line * (stored_columns // 8 * bits) + byte,
            has_line & (column < stored_columns),
        )
        pair = tl.load(place, inside, other=0).to(tl.int32)
        if KIND == "int3":
            pair |= tl.load(place + 1, inside & (shift + bits > 8), other=0).to(tl.int32) << 8
        code = (pair >> shift) & ((1 << bits) - 1)
    else:
        line_bytes = stored_columns // UNIT * (UNIT // 2)
        byte = first // UNIT * (UNIT // 2) + tl.arange(0, DEPTH // 2)[None, :]
        both = tl.load(codes + line * line_bytes + byte, has_line & (byte < line_bytes), other=0)
        code = tl.interleave(both & 15, both >> 4)

    if KIND == "fp8":
        value = from_fp8(code)
    elif KIND == "table":
        value = tl.load(code_values + code.to(tl.int32), has_line, other=0.0)
    else:
        value = code.to(tl.float32)
    value = tl.reshape(value, (COLUMNS, DEPTH // UNIT, UNIT))
    unit_start = first + UNIT * tl.arange(0, DEPTH // UNIT)[None, :]
    group = line * (stored_columns // group_size) + unit_start // group_size
    has_group = has_line & (unit_start < stored_columns)
    if KIND != "fp8" and KIND != "table":
        value -= tl.load(zeros + group, has_group, other=0).to(tl.float32)[:, :, None]
    return tl.reshape(value * tl.load(scales + group, has_group, other=0.0)[:, :, None], (COLUMNS, DEPTH))
