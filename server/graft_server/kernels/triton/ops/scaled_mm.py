"""FP8 weights on FP8 tensor cores, through torch. Each token is rounded to FP8 on a scale of its own."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graft_server.kernels.triton.dtypes import MAX_FP8, to_fp8
from graft_server.kernels.triton.tiles import Tiles, cdiv
from graft_server.kernels.triton.weights import Matrices

# With fewer rows, reading the weights sets the pace, and rounding the inputs would gain nothing.
MIN_SCALED_ROWS = 33
COLUMNS = tl.constexpr(2048)


def suits_scaled_mm(part: Matrices, inputs: int, rows: int) -> bool:
    """torch takes one scale for each output, and sides that are multiples of 16."""
    is_plain = part.kind == "fp8" and part.order is None and part.group_size == part.columns == inputs
    return is_plain and part.outputs % 16 == 0 and rows >= MIN_SCALED_ROWS


def scaled_mm(x: Tensor, part: Matrices, out: Tensor, tiles: Tiles) -> None:
    assert part.scales is not None
    codes, scales = x.new_empty(x.shape, dtype=torch.uint8), x.new_empty((len(x), 1), dtype=torch.float32)
    rows = tiles.rows(1, len(x))
    _quantize_rows[(cdiv(len(x), rows),)](x, x.stride(0), codes, scales, *x.shape, rows)
    fp8 = torch.float8_e4m3fn
    operands = codes.view(fp8), part.values[0].view(fp8).T, scales, part.scales.view(-1)[None]
    # With a scale for each row, not every GPU can write another type.
    if out.dtype == torch.bfloat16 and out.is_contiguous():
        torch._scaled_mm(*operands, out_dtype=torch.bfloat16, out=out)
    else:
        out.copy_(torch._scaled_mm(*operands, out_dtype=torch.bfloat16))


@triton.jit(do_not_specialize=["count"])
def _quantize_rows(
    x: tl.tensor,
    stride: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    largest = tl.full((ROWS, COLUMNS), 1e-30, tl.float32)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        piece = tl.load(x + row * stride + column, (row < count) & (column < width), other=0.0).to(tl.float32)
        # The codes have no NaN, so an infinite scale is what marks a broken token.
        largest = tl.maximum(largest, tl.where(piece == piece, tl.abs(piece), float("inf")))
    scale = tl.max(largest, 1, keep_dims=True) / MAX_FP8
    tl.store(scales + row, scale, row < count)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = (row < count) & (column < width)
        piece = tl.load(x + row * stride + column, inside, other=0.0).to(tl.float32)
        tl.store(codes + row * width + column, to_fp8(piece * (1 / scale)), inside)
