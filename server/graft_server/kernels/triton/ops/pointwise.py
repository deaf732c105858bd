"""The kernels that work on each token alone: embedding, norm and activation."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from graft_server.kernels.interface import Activation, ClampedSwiglu, NormWeights
from graft_server.kernels.triton.adapter import (
    GAINS,
    MAP,
    MAP_LENGTH,
    OWN_ROWS,
    RANK,
    SCALE,
    A,
    B,
    entry_of,
    tensor_at,
)
from graft_server.kernels.triton.batch import TritonBatch
from graft_server.kernels.triton.tables import ADAPTER, ID, NUM_MODULES, POSITION, TOKEN_WORDS
from graft_server.kernels.triton.tiles import Tiles, cdiv, next_power_of_2


class Added(NamedTuple):
    delta: Tensor
    scale: float


def embed(
    table: Tensor,
    out: Tensor,
    first: int,
    scale: float,
    module_id: int | None,
    by_position: bool,
    batch: TritonBatch,
) -> None:
    grid, shape = batch.shared.tiles.pointwise(*out.shape)
    key = (POSITION if by_position else ID).value, -1 if module_id is None else module_id
    _embed[grid](table, len(table), first, batch.tables.tokens, *key, float(scale), out, *out.shape, **shape)


def normalize(
    x: Tensor, added: Added | None, norm: NormWeights, out: Tensor, width: int, batch: TritonBatch
) -> None:
    """Each run of `width` columns is normalized apart. The norm's weight covers one run, or all."""
    runs, columns = x.shape[1] // width, next_power_of_2(width)
    tiles = batch.shared.tiles
    columns = columns if tiles.interpreted else max(256, columns)
    rows = min(tiles.rows(1, len(x) * runs), 2**20 // columns)
    delta = (added.delta, float(added.scale), 1) if added else (x, 0.0, 0)
    bias = (norm.weight, 0) if norm.bias is None else (norm.bias, 1)
    _normalize[(cdiv(len(x) * runs, rows),)](
        *(x, *delta, out, x.stride(0), len(x), runs, width, batch.tables.tokens),
        *(
            norm.weight,
            len(norm.weight),
            *bias,
            float(norm.epsilon),
            int(norm.centered),
            norm.module_id,
            rows,
            columns,
        ),
        num_warps=min(16, max(2, columns // 512)),
    )


def activate(x: Tensor, activation: Activation, out: Tensor, tiles: Tiles) -> None:
    gate(x, activation, None if x.shape == out.shape else x[:, out.shape[1] :], out, tiles)


def gate(gates: Tensor, activation: Activation, x: Tensor | None, out: Tensor, tiles: Tiles) -> None:
    grid, shape = tiles.pointwise(*out.shape)
    factors = (gates, gates.stride(0), 0) if x is None else (x, x.stride(0), 1)
    _activate[grid](gates, gates.stride(0), *factors, out, out.stride(0), *out.shape, activation, **shape)


def clamped_swiglu(x: Tensor, activation: ClampedSwiglu, out: Tensor, tiles: Tiles) -> None:
    grid, shape = tiles.pointwise(*out.shape)
    _clamped_swiglu[grid](x, *map(float, activation), out, *out.shape, **shape)


@triton.jit(do_not_specialize=["entries", "first", "key", "module_id", "count"])
def _embed(
    table: tl.tensor,
    entries: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    key: tl.tensor,
    module_id: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    record, is_token = tokens + token * TOKEN_WORDS, token < count
    wanted = tl.load(record + key, is_token, other=0)
    line = wanted - first
    is_held = is_token & (line >= 0) & (line < entries)
    y = tl.load(table + line * width + column, is_held & (column < width), other=0.0).to(tl.float32)

    address, num_modules = (
        tl.load(record + ADAPTER, is_token, other=0),
        tl.load(record + NUM_MODULES, is_token, other=0),
    )
    entry, has_entry = entry_of(address, module_id, 0), is_held & (module_id >= 0) & (module_id < num_modules)
    rank = tl.load(entry + RANK, has_entry, other=0)
    a = tensor_at(address, tl.load(entry + A, has_entry, other=0), table.dtype.element_ty) + line * rank
    b = tensor_at(address, tl.load(entry + B, has_entry, other=0), table.dtype.element_ty) + column
    lora_scale = tl.load(entry + SCALE, has_entry, other=0).to(tl.float32, bitcast=True)
    for index in range(tl.max(rank)):
        factor = tl.load(a + index, index < rank, other=0.0).to(tl.float32) * lora_scale
        y += factor * tl.load(b + index * width, (index < rank) & (column < width), other=0.0).to(tl.float32)
    gains_at = tl.load(entry + GAINS, has_entry, other=0)
    gains, has_gain = tensor_at(address, gains_at, tl.float32) + column, (gains_at > 0) & (column < width)
    y = y * tl.load(gains, has_gain, other=1.0) + tl.load(gains + width, has_gain, other=0.0)

    header, has_header = address.to(tl.pointer_type(tl.int32)), (module_id >= 0) & (num_modules > 0)
    is_mapped = wanted < tl.load(header + MAP_LENGTH, has_header, other=0)
    row_map = tensor_at(address, tl.load(header + MAP, is_mapped, other=0), tl.int32)
    own_row = tl.load(row_map + wanted, is_mapped, other=-1).to(tl.int64)
    own_rows = tensor_at(address, tl.load(header + OWN_ROWS, is_mapped, other=0), table.dtype.element_ty)
    own = tl.load(own_rows + own_row * width + column, (own_row >= 0) & (column < width), other=0.0)
    y = tl.where(own_row >= 0, own.to(tl.float32), y)
    tl.store(out + token * width + column, y * scale, is_token & (column < width))


@triton.jit(do_not_specialize=["has_delta", "count", "runs", "has_bias", "centered", "module_id"])
def _normalize(
    x: tl.tensor,
    delta: tl.tensor,
    delta_scale: tl.tensor,
    has_delta: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    runs: tl.tensor,
    width: tl.tensor,
    tokens: tl.tensor,
    weight: tl.tensor,
    weight_length: tl.tensor,
    bias: tl.tensor,
    has_bias: tl.tensor,
    epsilon: tl.tensor,
    centered: tl.tensor,
    module_id: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, start, column = row // runs, row % runs * width, tl.arange(0, COLUMNS)[None, :]
    place, inside = token * stride + start + column, (token < count) & (column < width)
    y = tl.load(x + place, inside, other=0.0).to(tl.float32)
    y += delta_scale * tl.load(delta + place, inside & (has_delta != 0), other=0.0).to(tl.float32)
    tl.store(x + place, y, inside & (has_delta != 0))
    if centered != 0:
        y = tl.where(inside, y - tl.sum(y, 1, keep_dims=True) / width, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / width + epsilon)

    record = tokens + token * TOKEN_WORDS
    address = tl.load(record + ADAPTER, token < count, other=0)
    has_entry = module_id < tl.load(record + NUM_MODULES, token < count, other=0)
    gains_at = tl.load(entry_of(address, module_id, 0) + GAINS, has_entry, other=0)
    index = tl.where(weight_length > width, start, 0) + column
    gains, is_own = tensor_at(address, gains_at, tl.float32) + index, gains_at > 0
    gain = tl.load(weight + index, inside & ~is_own, other=0.0) + tl.load(gains, inside & is_own, other=0.0)
    shift = tl.load(bias + index, inside & ~is_own & (has_bias != 0), other=0.0)
    shift += tl.load(gains + weight_length, inside & is_own, other=0.0)
    tl.store(out + place, y * gain + shift, inside)


@triton.jit(do_not_specialize=["gated", "count"])
def _activate(
    x: tl.tensor,
    x_stride: tl.tensor,
    factors: tl.tensor,
    factors_stride: tl.tensor,
    gated: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (token < count) & (column < width)
    y = activated(tl.load(x + token * x_stride + column, inside, other=0.0).to(tl.float32), ACTIVATION)
    y *= tl.load(factors + token * factors_stride + column, inside & (gated != 0), other=1.0).to(tl.float32)
    tl.store(out + token * out_stride + column, y, inside)


@triton.jit
def activated(y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        y /= 1 + tl.exp(-y)
    elif ACTIVATION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        y /= 1 + tl.exp(-1.5957691216057308 * (y + 0.044715 * y * y * y))
    elif ACTIVATION == "sigmoid":
        y = 1 / (1 + tl.exp(-y))
    elif ACTIVATION == "relu":
        y = tl.where(y < 0, 0.0, y)
    elif ACTIVATION == "relu2":
        y = tl.where(y < 0, 0.0, y * y)
    else:
        tl.static_assert(ACTIVATION == "identity")
    return y


@triton.jit(do_not_specialize=["count"])
def _clamped_swiglu(
    x: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    place, inside = token * width + column, (token < count) & (column < width)
    gates = tl.load(x + 2 * place, inside, other=0.0).to(tl.float32)
    up = tl.load(x + 2 * place + 1, inside, other=0.0).to(tl.float32)
    gates = tl.where(gates > limit, limit, gates)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    tl.store(out + place, gates / (1 + tl.exp(-alpha * gates)) * (up + 1), inside)
