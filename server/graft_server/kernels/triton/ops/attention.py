"""Paged flash attention. A program's queries are some tokens times the heads that share a KV head.

A short row has too few queries to fill a GPU, so its keys are split among programs, and a second kernel
joins their results.
"""

import math
from collections.abc import Set
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from graft_server.kernels.interface import BLOCK_SIZE, AttentionConfig
from graft_server.kernels.reference.attention import PagedCache
from graft_server.kernels.triton.batch import TritonBatch
from graft_server.kernels.triton.dtypes import from_fp8, triton_type
from graft_server.kernels.triton.kernel_names import KernelName
from graft_server.kernels.triton.ops.sdpa import attend_long_rows, suits_sdpa
from graft_server.kernels.triton.tables import BLOCKS, COUNT, END, FIRST, SPAN_WORDS, START
from graft_server.kernels.triton.tiles import MIN_ROWS, Tiles, cdiv
from graft_server.kernels.triton.tuning import Tile

BLOCK = tl.constexpr(BLOCK_SIZE)
# Fewer keys are not worth a program of their own.
MIN_SHARE = tl.constexpr(128)
# Even a full GPU gets some splits, or one long row among short ones would hold up the step.
MIN_SPLITS, MAX_SPLITS = 4, 32
WANTED_PROGRAMS = 1024
NO_WINDOW = 2**30
# Finite, so that keys of which none is visible change nothing.
LOWEST = tl.constexpr(-1e30)
# Scores are kept as powers of two, which the GPU computes directly.
LOG2_E = tl.constexpr(math.log2(math.e))
# Rows with fewer scores than this, as an encoder's often have, are not worth launches of their own.
MIN_SDPA_SCORES = 128**2


def cache_tensors(cache: PagedCache) -> tuple[Tensor, Tensor, Tensor]:
    """Kernels take FP8 as bytes."""
    keys, values = cache.keys, cache.values
    if keys.itemsize == 1:
        keys, values = keys.view(torch.uint8), values.view(torch.uint8)
    return keys, values, cache.scales


class Attention:
    def __init__(
        self,
        qkv: Tensor,
        cache: PagedCache,
        config: AttentionConfig,
        out: Tensor,
        tiles: Tiles,
        disabled: Set[KernelName],
    ) -> None:
        self._qkv, self._cache, self._config, self._out = qkv, cache, config, out
        runs = [
            (kv_head, first, min(MIN_ROWS, end - first))
            for kv_head, (start, end) in enumerate(pairwise(config.head_bounds))
            for first in range(start, end, MIN_ROWS)
        ]
        # For each program: a KV head, its first query head, and how many it takes.
        self._runs = torch.tensor(runs, dtype=torch.int32).to(out.device)
        self._max_run = max(count for *_, count in runs)
        self.span_tokens = max(1, tiles.span_queries // self._max_run)
        self._kv_heads = torch.repeat_interleave(torch.tensor(config.head_bounds).diff()).to(out.device)
        self._sinks = torch.tensor(config.sinks, dtype=torch.float32).to(out.device)
        self._splits_keys = "decode_attention" not in disabled
        self._has_prefill_kernel = "prefill_attention" not in disabled
        # Its self-test leaves the short rows to the decode kernel, so without that it is untested.
        self._has_sdpa = "sdpa" not in disabled and self._splits_keys and suits_sdpa(config)

    def __call__(self, batch: TritonBatch) -> None:
        is_prefill_done = bool(batch.prefill_scores) and self._attend_long_rows(batch)
        spans = batch.short_spans(self.span_tokens, of_every_row=not is_prefill_done)
        if len(spans):
            self._attend_short_spans(batch, spans)

    def _attend_long_rows(self, batch: TritonBatch) -> bool:
        """Whether any kernel takes them whole."""
        tiles, scores = batch.shared.tiles, batch.prefill_scores
        prefers_sdpa = not tiles.tensor_cores and sum(scores) >= MIN_SDPA_SCORES * len(scores)
        if self._has_sdpa and (prefers_sdpa or not self._has_prefill_kernel):
            attend_long_rows(self._qkv, self._cache, self._config, self._kv_heads, self._out, batch)
        elif self._has_prefill_kernel:
            tile = tiles.prefill_attention(self._cache.keys.shape[2], batch.num_tokens * self._max_run)
            self._launch(batch, batch.long_spans(tile.rows // self._max_run), tile, self._out, None, splits=1)
        return self._has_sdpa or self._has_prefill_kernel

    def _attend_short_spans(self, batch: TritonBatch, spans: Tensor) -> None:
        tiles, size, heads = batch.shared.tiles, self._cache.keys.shape[2], self._config.head_bounds[-1]
        span_tokens = 1 if batch.is_decode else self.span_tokens
        if batch.is_graph:
            span_tokens = batch.shared.span_tokens
        if not self._splits_keys:
            tile = tiles.prefill_attention(size, span_tokens * self._max_run)
            self._launch(batch, spans, tile, self._out, None, splits=1)
            return
        splits = min(MAX_SPLITS, max(MIN_SPLITS, WANTED_PROGRAMS // (len(spans) * len(self._runs))))
        splits = 2 if tiles.interpreted else splits
        tile = tiles.decode_attention(size, span_tokens * self._max_run)
        # Where spans hold one token each, or are only a few of a large step's, they index the parts.
        by_span = span_tokens * len(spans) <= batch.num_tokens
        slots, stride = (span_tokens * len(spans), span_tokens) if by_span else (batch.num_tokens, 0)
        parts = self._out.new_empty((slots, heads, splits, size), dtype=torch.float32)
        weights = parts.new_empty(slots, heads, splits)
        self._launch(batch, spans, tile, parts, weights, splits, stride)
        rows = min(64 if size <= 256 else 16, tiles.rows(1, len(spans) * heads))
        _merge_splits[(cdiv(len(spans) * heads, rows),)](
            *(spans, stride, parts, weights, self._out, self._out.stride(0), len(spans), heads, splits, size),
            *(rows, 2 if tiles.interpreted else MAX_SPLITS, tile.depth),
        )

    def _launch(
        self,
        batch: TritonBatch,
        spans: Tensor,
        tile: Tile,
        out: Tensor,
        weights: Tensor | None,
        splits: int,
        span_stride: int = 0,
    ) -> None:
        config, cache = self._config, self._cache
        _paged_attention[(len(spans), len(self._runs), splits)](
            *(self._qkv, self._qkv.stride(0), *cache_tensors(cache), *cache.keys.shape),
            *(cache.keys.stride(0), cache.group, batch.shared.cache_groups, spans, span_stride),
            *(self._runs, self._max_run, config.head_bounds[-1], splits, out, out.stride(0), weights),
            *(float(config.scale), config.sliding_window or NO_WINDOW, int(config.causal)),
            *(
                self._sinks,
                len(config.sinks),
                float(config.soft_cap or 0),
                triton_type(batch.shared.tiles.dtype),
            ),
            **tile.options,
        )


@triton.jit
def _first_slot(
    span: tl.tensor, span_index: tl.tensor, span_stride: tl.tensor, is_span: tl.tensor
) -> tl.tensor:
    """Where a span's tokens keep the results of their splits. Without a stride, that is by token."""
    return tl.where(span_stride > 0, span_index * span_stride, tl.load(span + FIRST, is_span, other=0))


@triton.jit(
    do_not_specialize=[
        "slots",
        "kv_heads",
        "group",
        "groups",
        "span_stride",
        "max_run",
        "heads",
        "splits",
        "window",
        "causal",
        "has_sinks",
    ]
)
def _paged_attention(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cache_scales: tl.tensor,
    slots: tl.tensor,
    kv_heads: tl.tensor,
    size: tl.tensor,
    slot_stride: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    spans: tl.tensor,
    span_stride: tl.tensor,
    runs: tl.tensor,
    max_run: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    causal: tl.tensor,
    sinks: tl.tensor,
    has_sinks: tl.tensor,
    SOFT_CAP: tl.constexpr,
    TYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """With `weights`, each split writes its result to `out` and its log-sum-exp, to base two, there."""
    span_index = tl.program_id(0).to(tl.int64)
    span, run = spans + span_index * SPAN_WORDS, runs + tl.program_id(1) * 3
    count, start = tl.load(span + COUNT).to(tl.int32), tl.load(span + START).to(tl.int32)
    if count == 0:
        return
    blocks = tl.load(span + BLOCKS).to(tl.pointer_type(tl.int64))
    kv_head, query = tl.load(run), tl.arange(0, ROWS)[:, None]
    token, head = query // max_run, tl.load(run + 1) + query % max_run
    is_query = (token < count) & (query % max_run < tl.load(run + 2))
    row, feature = tl.load(span + FIRST) + token, tl.arange(0, DEPTH)[None, :]

    low = tl.maximum(0, start + 1 - window)
    high = tl.where(causal != 0, start + count, tl.load(span + END).to(tl.int32))
    if weights is not None:
        share = tl.maximum(MIN_SHARE, (high - low + splits * COLUMNS - 1) // (splits * COLUMNS) * COLUMNS)
        low += tl.program_id(2) * share
        high = tl.minimum(high, low + share)
    inside = is_query & (feature < size) & (low < high)
    queries = tl.load(qkv + row * qkv_stride + head * size + feature, inside, other=0.0).to(TYPE)

    if keys.dtype.element_ty == tl.uint8:
        scale = scale * tl.load(cache_scales + kv_head)
    # The first split always has keys, so the sink joins that one.
    has_sink = is_query & (has_sinks != 0) & (tl.program_id(2) == 0)
    highest, total = tl.load(sinks + head, has_sink, other=LOWEST) * LOG2_E, has_sink.to(tl.float32)
    result = tl.full((ROWS, DEPTH), 0.0, tl.float32)
    # Every query sees the keys between these two.
    seen_from, seen_until = start + count - window, tl.where(causal != 0, tl.minimum(high, start + 1), high)
    for first in range(low, high, COLUMNS):
        position = first + tl.arange(0, COLUMNS)
        block = tl.load(blocks + position // BLOCK * groups + group, position < high, other=0)
        slot = (block * BLOCK + position % BLOCK)[:, None]
        places = slot * slot_stride + kv_head * size + feature
        is_held = (position[:, None] < high) & (slot < slots) & (feature < size)
        key, value = tl.load(keys + places, is_held, other=0), tl.load(values + places, is_held, other=0)
        if keys.dtype.element_ty == tl.uint8:
            key, value = from_fp8(key).to(TYPE), from_fp8(value).to(TYPE)

        scores = tl.dot(queries, tl.trans(key), input_precision="ieee")
        if SOFT_CAP > 0:
            scores = (SOFT_CAP * LOG2_E) * (2 / (1 + tl.exp(scores * (scale * (-2 / SOFT_CAP)))) - 1)
        else:
            scores *= scale * LOG2_E
        if (first < seen_from) | (first + COLUMNS > seen_until):
            distance = start + token - position[None, :]
            is_seen = (position[None, :] < high) & (distance < window) & ((distance >= 0) | (causal == 0))
            scores = tl.where(is_seen, scores, -float("inf"))

        new_highest = tl.maximum(highest, tl.max(scores, 1, keep_dims=True))
        shares, decay = tl.exp2(scores - new_highest), tl.exp2(highest - new_highest)
        total = total * decay + tl.sum(shares, 1, keep_dims=True)
        result = tl.dot(shares.to(TYPE), value, result * decay, input_precision="ieee")
        highest = new_highest

    if keys.dtype.element_ty == tl.uint8:
        result *= tl.load(cache_scales + kv_heads + kv_head)
    if weights is None:
        tl.store(out + row * out_stride + head * size + feature, result / total, inside)
    else:
        own_slot = _first_slot(span, span_index, span_stride, count > 0) + token
        part = (own_slot * heads + head) * splits + tl.program_id(2)
        # A query may see none of a split's keys, and the merge does not read such a result.
        tl.store(out + part * size + feature, result / total, inside)
        tl.store(weights + part, highest + tl.log2(total), is_query)


@triton.jit(do_not_specialize=["span_stride", "count", "heads", "splits"])
def _merge_splits(
    spans: tl.tensor,
    span_stride: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    size: tl.tensor,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    span_index, head = (index // heads).to(tl.int64), index % heads
    span, is_span = spans + span_index * SPAN_WORDS, span_index < count
    tokens, first_row = (
        tl.load(span + COUNT, is_span, other=0).to(tl.int32),
        tl.load(span + FIRST, is_span, other=0),
    )
    first_slot = _first_slot(span, span_index, span_stride, is_span)
    split, feature = tl.arange(0, SPLITS)[None, :], tl.arange(0, DEPTH)[None, :]
    for token in range(tl.max(tokens)):
        part = ((first_slot + token) * heads + head) * splits + split
        logs = tl.load(weights + part, (token < tokens) & (split < splits), other=-float("inf"))
        shares = tl.exp2(logs - tl.max(logs, 1, keep_dims=True))
        inside = (logs != -float("inf"))[:, :, None] & (feature < size)[:, None, :]
        results = tl.load(parts + part[:, :, None] * size + feature[:, None, :], inside, other=0.0)
        joined = tl.sum(results * shares[:, :, None], 1) / tl.sum(shares, 1, keep_dims=True)
        place = out + (first_row + token) * out_stride + head * size + feature
        tl.store(place, joined, (token < tokens) & (feature < size))
