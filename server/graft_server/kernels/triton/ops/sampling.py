"""From logits to tokens. Each row is split into chunks, with a program for each, and nothing is sorted.

Top-k and top-p look for a distance from the top logit. Floats from zero up sort as their bits do, so that
is found digit by digit, as in a radix select. Every sum has a fixed order, so all ranks choose alike.
"""

import math
from collections.abc import Mapping, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from graft_server.kernels.interface import LogitsFilter
from graft_server.kernels.reference.sampling import keep_typical
from graft_server.kernels.transfer import upload
from graft_server.kernels.triton.tiles import cdiv, next_power_of_2

CHUNK = tl.constexpr(4096)
WARPS = 8
# Bounds on a temperature's inverse, within which no logit overflows into NaN.
MIN_FACTOR, MAX_FACTOR = 1e-30, 1e30
DIGIT_BITS, BINS, DIGITS = tl.constexpr(4), tl.constexpr(16), tl.constexpr(8)
NO_LIMIT = tl.constexpr(0x7FFFFFFF)
# What is known of a chunk: its largest logit, the first token with that, and its sum of exp(logit - that).
TOP, ARGMAX, MASS, STATISTICS_WORDS = map(tl.constexpr, range(4))
# A row's filter. The last is min-p's limit on the distance.
ROW, FACTOR, TOP_K, TOP_P, MAX_DISTANCE, FILTER_WORDS = map(tl.constexpr, range(6))


def apply_token_bitmask(logits: Tensor, masks: Mapping[int, bytes]) -> None:
    width = logits.shape[1]
    size = cdiv(width, 8)
    joined = bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks.values())
    bits = upload(torch.frombuffer(joined, dtype=torch.uint8), logits.device)
    rows = upload(torch.tensor(list(masks)), logits.device)
    _apply_token_bitmask[(len(masks), cdiv(width, CHUNK.value))](logits, logits.stride(0), width, rows, bits)


def filter_table(rows: Sequence[LogitsFilter], device: torch.device) -> Tensor:
    def settings(row: LogitsFilter) -> tuple[float, ...]:
        factor = min(MAX_FACTOR, max(MIN_FACTOR, 1 / (row.temperature or 1)))
        return row.row, factor, row.top_k, row.top_p, -math.log(row.min_p) if row.min_p else math.inf

    return upload(torch.tensor([settings(row) for row in rows], dtype=torch.float32), device)


def filter_logits(logits: Tensor, rows: Sequence[LogitsFilter], table: Tensor) -> None:
    count, width, chunks = len(rows), logits.shape[1], cdiv(logits.shape[1], CHUNK.value)
    shared = logits, logits.stride(0), width, _statistics(logits, max(each.row for each in rows) + 1), table
    limits = logits.new_full((count,), NO_LIMIT.value, dtype=torch.int32)
    histograms = logits.new_empty(DIGITS.value, count, chunks, BINS.value)
    # After each digit: the digits so far, and how much is still wanted among the tokens that have them.
    prefixes, wanted = limits.new_empty(DIGITS.value, count), logits.new_empty(DIGITS.value, count)
    has_top_k, has_top_p = (
        any(0 < each.top_k < width for each in rows),
        any(0 < each.top_p < 1 for each in rows),
    )
    for by_mass in [0] * has_top_k + [1] * has_top_p:
        for level in range(DIGITS.value + 1):
            _radix_select[(count, chunks if level < DIGITS.value else 1)](
                *shared, limits, histograms, prefixes, wanted, level, by_mass, _lanes(chunks), num_warps=WARPS
            )
    _apply_limits[(count, chunks)](*shared, limits, _lanes(chunks), num_warps=WARPS)
    for row in rows:
        if 0 < row.typical_p < 1:
            keep_typical(logits[row.row], row.typical_p)


def sample(logits: Tensor, quantiles: Tensor | None, tokens: Tensor) -> Tensor:
    """For each row: its token, that token's logit, and the two terms of the log-sum-exp.

    The token also goes to `tokens`. Without quantiles, each row takes its likeliest.
    """
    count, width = len(tokens), logits.shape[1]
    samples, statistics = logits.new_empty(count, 4), _statistics(logits, count)
    drawn = (samples, 0) if quantiles is None else (quantiles, 1)
    lanes = _lanes(statistics.shape[1])
    _sample[(count,)](
        logits, logits.stride(0), width, statistics, *drawn, samples, tokens, lanes, num_warps=WARPS
    )
    return samples


def _lanes(chunks: int) -> int:
    """One size serves every vocabulary up to Gemma's."""
    return max(64, next_power_of_2(chunks))


def _statistics(logits: Tensor, rows: int) -> Tensor:
    chunks = cdiv(logits.shape[1], CHUNK.value)
    statistics = logits.new_empty(rows, chunks, STATISTICS_WORDS.value)
    _chunk_statistics[(rows, chunks)](logits, logits.stride(0), logits.shape[1], statistics, num_warps=WARPS)
    return statistics


@triton.jit
def _apply_token_bitmask(
    logits: tl.tensor, stride: tl.tensor, width: tl.tensor, rows: tl.tensor, bits: tl.tensor
) -> None:
    index, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    byte = tl.load(bits + index * ((width + 7) // 8) + token // 8, token < width, other=0).to(tl.int32)
    is_barred = (token < width) & (((byte >> (token % 8)) & 1) == 0)
    tl.store(logits + tl.load(rows + index) * stride + token, -float("inf"), is_barred)


@triton.jit
def _chunk_statistics(logits: tl.tensor, stride: tl.tensor, width: tl.tensor, statistics: tl.tensor) -> None:
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    piece = tl.load(logits + row * stride + token, token < width, other=-float("inf"))
    top = tl.max(piece, 0)
    own = statistics + (row * tl.num_programs(1) + tl.program_id(1)) * STATISTICS_WORDS
    tl.store(own + TOP, top)
    tl.store(own + ARGMAX, tl.min(tl.where(piece == top, token, width), 0).to(tl.float32))
    tl.store(own + MASS, tl.sum(tl.where(piece == -float("inf"), 0.0, tl.exp(piece - top)), 0))


@triton.jit
def _of_chunks(
    statistics: tl.tensor,
    row: tl.tensor,
    width: tl.tensor,
    word: tl.constexpr,
    other: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    chunk, chunks = tl.arange(0, LANES), (width + CHUNK - 1) // CHUNK
    return tl.load(statistics + (row * chunks + chunk) * STATISTICS_WORDS + word, chunk < chunks, other=other)


@triton.jit
def _distances(
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    statistics: tl.tensor,
    settings: tl.tensor,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For this program's chunk: its logits' places, which exist, and how far they lie below the top."""
    row, token = tl.load(settings + ROW).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    top = tl.max(_of_chunks(statistics, row, width, TOP, -float("inf"), LANES), 0)
    places = logits + row * stride + token
    piece = tl.load(places, token < width, other=-float("inf"))
    return places, token < width, tl.abs(top - piece) * tl.load(settings + FACTOR)


@triton.jit(do_not_specialize=["level", "by_mass"])
def _radix_select(
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    statistics: tl.tensor,
    table: tl.tensor,
    limits: tl.tensor,
    histograms: tl.tensor,
    prefixes: tl.tensor,
    wanted_amounts: tl.tensor,
    level: tl.tensor,
    by_mass: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Takes a digit from the histograms of the level before, and writes its chunk's for the next digit.

    The last level has all digits, and lowers the row's limit to the least distance that holds enough.
    """
    index, count, chunk = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    settings, chunks, bins = table + index * FILTER_WORDS, (width + CHUNK - 1) // CHUNK, tl.arange(0, BINS)
    wanted = tl.load(settings + tl.where(by_mass != 0, TOP_P, TOP_K))
    if (wanted <= 0) | (wanted >= tl.where(by_mass != 0, 1, width)):
        return
    state, limit = level * count + index, tl.load(limits + index)
    prefix, own_amount = 0, 1.0
    if level > 0:
        earlier, lane = histograms + (state - count) * chunks * BINS, tl.arange(0, LANES)[:, None]
        amounts = tl.sum(tl.load(earlier + lane * BINS + bins[None, :], lane < chunks, other=0.0), 0)
        prefix, wanted = tl.load(prefixes + state - count), tl.load(wanted_amounts + state - count)
        if (level == 1) & (by_mass != 0):
            wanted *= tl.sum(amounts, 0)
        # Rounding can leave the last sum short of what is wanted.
        last = tl.max(tl.where(amounts > 0, bins, 0), 0)
        digit = tl.min(tl.where((tl.cumsum(amounts, 0) >= wanted) & (amounts > 0), bins, last), 0)
        wanted -= tl.sum(tl.where(bins < digit, amounts, 0.0), 0)
        prefix, own_amount = prefix * BINS + digit, tl.load(earlier + chunk * BINS + digit)
    if level == DIGITS:
        # Every thread must have read the limit before any changes it.
        tl.debug_barrier()
        tl.store(limits + index, tl.minimum(limit, prefix))
        return
    if chunk == 0:
        tl.store(prefixes + state, prefix)
        tl.store(wanted_amounts + state, wanted)

    histogram = tl.full((BINS,), 0.0, tl.float32)
    # After a few digits most chunks hold no candidate, and are not read again.
    if own_amount > 0:
        _, exists, distance = _distances(logits, stride, width, statistics, settings, LANES)
        bits = distance.to(tl.int32, bitcast=True)
        digits = bits >> ((DIGITS - 1 - level) * DIGIT_BITS)
        is_candidate = exists & (bits <= limit) & (digits >> DIGIT_BITS == prefix)
        amount = tl.where(is_candidate, tl.where(by_mass != 0, tl.exp(-distance), 1.0), 0.0)
        histogram = tl.sum(tl.where((digits & (BINS - 1))[None, :] == bins[:, None], amount[None, :], 0.0), 1)
    tl.store(histograms + (state * chunks + chunk) * BINS + bins, histogram)


@triton.jit
def _apply_limits(
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    statistics: tl.tensor,
    table: tl.tensor,
    limits: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    settings = table + tl.program_id(0) * FILTER_WORDS
    places, exists, distance = _distances(logits, stride, width, statistics, settings, LANES)
    of_min_p = tl.abs(tl.load(settings + MAX_DISTANCE)).to(tl.int32, bitcast=True)
    limit = tl.minimum(tl.load(limits + tl.program_id(0)), of_min_p)
    # NaN stays, so that a broken row is still noticed.
    is_kept = (distance.to(tl.int32, bitcast=True) <= limit) | (distance != distance)
    tl.store(places, tl.where(is_kept, -distance, -float("inf")), exists)


@triton.jit(do_not_specialize=["has_quantiles"], do_not_specialize_on_alignment=["tokens"])
def _sample(
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    statistics: tl.tensor,
    quantiles: tl.tensor,
    has_quantiles: tl.tensor,
    samples: tl.tensor,
    tokens: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, quantile = logits + index * stride, tl.load(quantiles + index, has_quantiles != 0, other=-1.0)
    tops = _of_chunks(statistics, index, width, TOP, -float("inf"), LANES)
    top = tl.max(tops, 0)
    masses = _of_chunks(statistics, index, width, MASS, 0.0, LANES) * tl.exp(tops - top)
    argmaxes = _of_chunks(statistics, index, width, ARGMAX, 0.0, LANES).to(tl.int32)
    total, token = tl.sum(masses, 0), tl.min(tl.where(tops == top, argmaxes, width), 0)

    if quantile >= 0:
        lane = tl.arange(0, LANES)
        chunk = _first_past(masses, lane, quantile * total)
        before, candidate = (
            tl.sum(tl.where(lane < chunk, masses, 0.0), 0),
            chunk * CHUNK + tl.arange(0, CHUNK),
        )
        piece = tl.load(row + candidate, candidate < width, other=-float("inf"))
        token = _first_past(tl.exp(piece - top), candidate, quantile * total - before)

    is_sound = (total == total) & (token < width)
    token = tl.where(is_sound, token, 0)
    tl.store(tokens + index, token)
    tl.store(samples + index * 4, token.to(tl.float32))
    tl.store(samples + index * 4 + 1, tl.load(row + token))
    # Apart, since in float32 a large top would swallow the rest.
    tl.store(samples + index * 4 + 2, top)
    tl.store(samples + index * 4 + 3, tl.where(is_sound, tl.log(total), float("nan")))


@triton.jit
def _first_past(masses: tl.tensor, indices: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Where their sum passes `wanted`. Rounding can leave it short, and then the last with mass serves."""
    last = tl.max(tl.where(masses > 0, indices, 0), 0)
    return tl.min(tl.where((tl.cumsum(masses, 0) > wanted) & (masses > 0), indices, last), 0)
