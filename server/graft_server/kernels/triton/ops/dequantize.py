"""From packed codes to weights: a tile inside a matmul, or a whole matrix for cuBLAS."""

import math

import triton
import triton.language as tl
from torch import Tensor

from graft_server.kernels.quantized import GROUP_UNIT
from graft_server.kernels.triton.dtypes import from_fp8
from graft_server.kernels.triton.tiles import Tiles, cdiv
from graft_server.kernels.triton.weights import Matrices

UNIT = tl.constexpr(GROUP_UNIT)
# Kinds that one branch of the kernel dequantizes alike.
KERNEL_KINDS = {
    "nf4": "table",
    "fp4": "table",
    "mxfp4": "table",
    "hqq4": "int4",
    "hqq3": "int3",
    "hqq2": "int2",
}


def layout_constants(part: Matrices, depth: int) -> dict[str, object]:
    """RUN columns of a tile always share a scale."""
    return {"KIND": KERNEL_KINDS.get(part.kind, part.kind), "RUN": math.gcd(part.group_size, depth)}


def dequantize(part: Matrices, first_output: int, out: Tensor, tiles: Tiles) -> None:
    """Fills `out` with the stored columns of some of the outputs."""
    tile = tiles.dequantize()
    _dequantize[(cdiv(part.columns, tile.depth), cdiv(len(out), tile.columns))](
        *(part.values, part.scales, part.zeros, part.code_values, part.columns, part.group_size),
        *(part.outputs, first_output, len(out), out),
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        **layout_constants(part, tile.depth),
    )


@triton.jit
def _dequantize(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    code_values: tl.tensor,
    stored_columns: tl.tensor,
    group_size: tl.tensor,
    outputs: tl.tensor,
    first_output: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    KIND: tl.constexpr,
    RUN: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    first, line = tl.program_id(0) * DEPTH, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    weights = dequantized_tile(
        codes, scales, zeros, code_values, tl.cast(0, tl.int64), first_output + line, line < count, outputs,
        first, stored_columns, group_size, KIND, RUN, COLUMNS, DEPTH,
    )  # fmt: skip
    column = first + tl.arange(0, DEPTH)[None, :]
    tl.store(
        out + line.to(tl.int64) * stored_columns + column, weights, (line < count) & (column < stored_columns)
    )


@triton.jit
def dequantized_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    code_values: tl.tensor,
    expert: tl.tensor,
    output: tl.tensor,
    has_output: tl.tensor,
    outputs: tl.tensor,
    first: tl.tensor,
    stored_columns: tl.tensor,
    group_size: tl.tensor,
    KIND: tl.constexpr,
    RUN: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """In float32, for a column of outputs and the stored columns from `first` on."""
    line = expert * outputs + output
    if KIND == "int8" or KIND == "fp8":
        byte = first + tl.arange(0, DEPTH)[None, :]
        code = tl.load(codes + line * stored_columns + byte, has_output & (byte < stored_columns), other=0)
    elif KIND == "int2" or KIND == "int3":
        bits: tl.constexpr = 2 if KIND == "int2" else 3
        column = first + tl.arange(0, DEPTH)[None, :]
        byte, shift = column * bits // 8, column * bits % 8
        place = codes + line * (stored_columns // 8 * bits) + byte
        inside = has_output & (column < stored_columns)
        pair = tl.load(place, inside, other=0).to(tl.int32)
        if KIND == "int3":
            pair |= tl.load(place + 1, inside & (shift + bits > 8), other=0).to(tl.int32) << 8
        code = (pair >> shift) & ((1 << bits) - 1)
    else:
        line_bytes = stored_columns // UNIT * (UNIT // 2)
        byte = first // UNIT * (UNIT // 2) + tl.arange(0, DEPTH // 2)[None, :]
        both = tl.load(codes + line * line_bytes + byte, has_output & (byte < line_bytes), other=0)
        both = both.to(tl.int32)
        code = tl.interleave(both & 15, both >> 4)

    if KIND == "fp8":
        value = from_fp8(code)
    elif KIND == "table":
        table = tl.load(code_values + tl.arange(0, 16))
        value = tl.gather(table, tl.reshape(code.to(tl.int32), (COLUMNS * DEPTH,)), 0)
    else:
        # This is 256 + code. A conversion would run at a fraction of the rate of these two operations.
        value = ((code.to(tl.int32) << 15) | 0x43800000).to(tl.float32, bitcast=True)
    value = tl.reshape(value, (COLUMNS, DEPTH // RUN, RUN))
    run_start = first + RUN * tl.arange(0, DEPTH // RUN)[None, :]
    group = (expert * (stored_columns // group_size) + run_start // group_size) * outputs + output
    has_group = has_output & (run_start < stored_columns)
    scale = tl.load(scales + group, has_group, other=0.0)[:, :, None]
    if KIND == "fp8" or KIND == "table":
        value *= scale
    else:
        value = value * scale - (256 + tl.load(zeros + group, has_group, other=0.0)[:, :, None]) * scale
    return tl.reshape(value, (COLUMNS, DEPTH))
