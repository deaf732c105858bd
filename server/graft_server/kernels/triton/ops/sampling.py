"""From logits to tokens, with a program for each row. Nothing is sorted."""

import math
from collections.abc import Mapping, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from graft_server.kernels.interface import LogitsFilter
from graft_server.kernels.reference.sampling import keep_typical
from graft_server.kernels.transfer import upload

STRIDE = tl.constexpr(4096)
WARPS = 8
# Bounds on a temperature's inverse, within which no logit overflows into NaN.
MIN_FACTOR, MAX_FACTOR = 1e-30, 1e30


def apply_token_bitmask(logits: Tensor, masks: Mapping[int, bytes]) -> None:
    width = logits.shape[1]
    size = triton.cdiv(width, 8)
    joined = bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks.values())
    bits = upload(torch.frombuffer(joined, dtype=torch.uint8), logits.device)
    rows = upload(torch.tensor(list(masks)), logits.device)
    _apply_token_bitmask[(len(masks), triton.cdiv(width, STRIDE.value))](
        logits, logits.stride(0), width, rows, bits
    )


def filter_logits(logits: Tensor, rows: Sequence[LogitsFilter]) -> None:
    def settings(row: LogitsFilter) -> tuple[float, ...]:
        factor = min(MAX_FACTOR, max(MIN_FACTOR, 1 / (row.temperature or 1)))
        return row.row, factor, row.top_k, row.top_p, -math.log(row.min_p) if row.min_p else math.inf

    table = upload(torch.tensor([settings(row) for row in rows], dtype=torch.float32), logits.device)
    _filter_logits[(len(rows),)](logits, logits.stride(0), logits.shape[1], table, num_warps=WARPS)
    for row in rows:
        if 0 < row.typical_p < 1:
            keep_typical(logits[row.row], row.typical_p)


def sample(logits: Tensor, quantiles: Tensor) -> Tensor:
    """For each row: its token, that token's logit, and the two terms of the log-sum-exp."""
    samples = logits.new_empty(len(quantiles), 4)
    _sample[(len(quantiles),)](logits, logits.stride(0), logits.shape[1], quantiles, samples, num_warps=WARPS)
    return samples


@triton.jit
def _apply_token_bitmask(
    logits: tl.tensor, stride: tl.tensor, width: tl.tensor, rows: tl.tensor, bits: tl.tensor
) -> None:
    index, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * STRIDE + tl.arange(0, STRIDE)
    byte = tl.load(bits + index * ((width + 7) // 8) + token // 8, token < width, other=0).to(tl.int32)
    is_barred = (token < width) & (((byte >> (token % 8)) & 1) == 0)
    tl.store(logits + tl.load(rows + index) * stride + token, -float("inf"), is_barred)


@triton.jit
def _load_logits(row: tl.tensor, first: tl.tensor, width: tl.tensor) -> tl.tensor:
    token = first + tl.arange(0, STRIDE)
    return tl.load(row + token, token < width, other=-float("inf"))


@triton.jit
def _highest(row: tl.tensor, width: tl.tensor) -> tl.tensor:
    highest = tl.full((STRIDE,), -float("inf"), tl.float32)
    for first in range(0, width, STRIDE):
        highest = tl.maximum(highest, _load_logits(row, first, width))
    return tl.max(highest, 0)


@triton.jit
def _amount_within(
    row: tl.tensor, width: tl.tensor, top: tl.tensor, factor: tl.tensor, limit: tl.tensor, MASS: tl.constexpr
) -> tl.tensor:
    """The mass or count of tokens whose distance from the top, read as an integer, is at most `limit`."""
    amounts = tl.full((STRIDE,), 0.0, tl.float32)
    for first in range(0, width, STRIDE):
        token = first + tl.arange(0, STRIDE)
        distance = (top - tl.load(row + token, token < width, other=-float("inf"))) * factor
        is_within = (token < width) & (distance.to(tl.int32, bitcast=True) <= limit)
        amounts += tl.where(is_within, tl.exp(-distance) if MASS else 1.0, 0.0)
    return tl.sum(amounts, 0)


@triton.jit
def _least_distance(
    row: tl.tensor, width: tl.tensor, top: tl.tensor, factor: tl.tensor, wanted: tl.tensor, MASS: tl.constexpr
) -> tl.tensor:
    """That holds the wanted amount. Floats from zero up sort as their bits do, so it is found bit by bit."""
    found = 0
    for bit in range(30, -1, -1):
        trial = found | (1 << bit)
        found = tl.where(_amount_within(row, width, top, factor, trial - 1, MASS) < wanted, trial, found)
    return found


@triton.jit
def _filter_logits(logits: tl.tensor, stride: tl.tensor, width: tl.tensor, table: tl.tensor) -> None:
    settings = table + tl.program_id(0) * 5
    row = logits + tl.load(settings).to(tl.int64) * stride
    factor, top_k, top_p = tl.load(settings + 1), tl.load(settings + 2), tl.load(settings + 3)
    top, limit = _highest(row, width), 0x7FFFFFFF
    if (top_k > 0) & (top_k < width):
        limit = _least_distance(row, width, top, factor, top_k, False)
    if (top_p > 0) & (top_p < 1):
        wanted = top_p * _amount_within(row, width, top, factor, limit, True)
        limit = tl.minimum(limit, _least_distance(row, width, top, factor, wanted, True))
    limit = tl.minimum(limit, tl.abs(tl.load(settings + 4)).to(tl.int32, bitcast=True))
    # Every thread must have read the row before any changes it.
    tl.debug_barrier()
    for first in range(0, width, STRIDE):
        distance = (top - _load_logits(row, first, width)) * factor
        # NaN stays, so that a broken row is still noticed.
        is_kept = (distance.to(tl.int32, bitcast=True) <= limit) | (distance != distance)
        token = first + tl.arange(0, STRIDE)
        tl.store(row + token, tl.where(is_kept, -distance, -float("inf")), token < width)


@triton.jit
def _sample(
    logits: tl.tensor, stride: tl.tensor, width: tl.tensor, quantiles: tl.tensor, samples: tl.tensor
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, quantile = logits + index * stride, tl.load(quantiles + index)
    top = _highest(row, width)
    masses, argmax = tl.full((STRIDE,), 0.0, tl.float32), tl.full((STRIDE,), 0x7FFFFFFF, tl.int32)
    for first in range(0, width, STRIDE):
        piece = _load_logits(row, first, width)
        masses += tl.exp(piece - top)
        argmax = tl.where(piece == top, tl.minimum(argmax, first + tl.arange(0, STRIDE)), argmax)
    total, token = tl.sum(masses, 0), tl.min(argmax, 0)

    if quantile >= 0:
        before, sampled = 0.0, tl.full((STRIDE,), 0x7FFFFFFF, tl.int32)
        for first in range(0, width, STRIDE):
            mass = tl.exp(_load_logits(row, first, width) - top)
            is_past = (before + tl.cumsum(mass, 0) > quantile * total) & (mass > 0)
            sampled = tl.where(is_past, tl.minimum(sampled, first + tl.arange(0, STRIDE)), sampled)
            before += tl.sum(mass, 0)
        # Rounding can leave the last sum short of the quantile.
        first_past = tl.min(sampled, 0)
        token = tl.where(first_past < width, first_past, token)

    is_sound = (total == total) & (token < width)
    token = tl.where(is_sound, token, 0)
    tl.store(samples + index * 4, token.to(tl.float32))
    tl.store(samples + index * 4 + 1, tl.load(row + token))
    # Apart, since in float32 a large top would swallow the rest.
    tl.store(samples + index * 4 + 2, top)
    tl.store(samples + index * 4 + 3, tl.where(is_sound, tl.log(total), float("nan")))
