"""Paged flash attention. A program's queries are some tokens times the heads that share a KV head.

A row of one token has too few queries to fill a GPU, so its keys are split among programs, and a
second kernel joins their results.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from graft_server.kernels.interface import BLOCK_SIZE, AttentionConfig
from graft_server.kernels.reference.attention import PagedCache
from graft_server.kernels.triton.batch import BLOCKS, COUNT, END, FIRST, SPAN_WORDS, START, TritonBatch
from graft_server.kernels.triton.dtypes import from_fp8, triton_type
from graft_server.kernels.triton.tiles import MIN_ROWS, Tile

BLOCK = tl.constexpr(BLOCK_SIZE)
# Fewer keys are not worth a program of their own.
MIN_SHARE = tl.constexpr(128)
# Even a full GPU gets some splits, or one long row among short ones would hold up the step.
MIN_SPLITS, MAX_SPLITS = 4, 32
WANTED_PROGRAMS = 1024
NO_WINDOW = 2**30
# Finite, so that keys of which none is visible change nothing.
LOWEST = tl.constexpr(-1e30)


def cache_tensors(cache: PagedCache) -> tuple[Tensor, Tensor, Tensor]:
    """Kernels take FP8 as bytes."""
    keys, values = cache.keys, cache.values
    if keys.itemsize == 1:
        keys, values = keys.view(torch.uint8), values.view(torch.uint8)
    return keys, values, cache.scales


@dataclass(frozen=True)
class Attention:
    qkv: Tensor
    cache: PagedCache
    config: AttentionConfig
    out: Tensor
    # For each program: a KV head, its first query head, and how many it takes.
    runs: Tensor
    max_run: int
    # For each query head.
    sinks: Tensor | None

    @staticmethod
    def bind(qkv: Tensor, cache: PagedCache, config: AttentionConfig, out: Tensor) -> "Attention":
        runs = [
            (kv_head, first, min(MIN_ROWS, end - first))
            for kv_head, (start, end) in enumerate(pairwise(config.head_bounds))
            for first in range(start, end, MIN_ROWS)
        ]
        table = torch.tensor(runs, dtype=torch.int32).to(out.device)
        sinks = torch.tensor(config.sinks, dtype=torch.float32).to(out.device) if config.sinks else None
        return Attention(qkv, cache, config, out, table, max(count for *_, count in runs), sinks)

    def __call__(self, batch: TritonBatch) -> None:
        tiles, size = batch.shared.tiles, self.cache.keys.shape[2]
        tile = tiles.attention(size, max(MIN_ROWS + 1, batch.num_tokens * self.max_run))
        if (prefills := batch.prefills(tile.rows // self.max_run)) is not None:
            self._launch(batch, prefills, tile, self.out, None, splits=1)
        decodes = batch.tables.decodes
        if not len(decodes):
            return
        splits = min(MAX_SPLITS, max(MIN_SPLITS, WANTED_PROGRAMS // (len(decodes) * len(self.runs))))
        splits = 2 if tiles.interpreted else splits
        heads, tile = self.config.head_bounds[-1], tiles.attention(size, self.max_run)
        parts = self.out.new_empty(len(decodes), heads, splits, size)
        weights = self.out.new_empty(len(decodes), heads, splits)
        self._launch(batch, decodes, tile, parts, weights, splits)
        rows = min(64 if size <= 256 else 16, tiles.rows(1, len(decodes) * heads))
        _merge_splits[(triton.cdiv(len(decodes) * heads, rows),)](
            *(decodes, parts, weights, self.out, self.out.stride(0), len(decodes), heads, splits, size),
            *(rows, MAX_SPLITS, tile.depth),
        )

    def _launch(
        self, batch: TritonBatch, spans: Tensor, tile: Tile, out: Tensor, weights: Tensor | None, splits: int
    ) -> None:
        config = self.config
        _paged_attention[(len(spans), len(self.runs), splits)](
            *(self.qkv, self.qkv.stride(0), *cache_tensors(self.cache), *self.cache.keys.shape),
            *(self.cache.keys.stride(0), self.cache.group, batch.shared.cache_groups),
            *(spans, self.runs, self.max_run, config.head_bounds[-1], splits, out, out.stride(0), weights),
            *(
                float(config.scale),
                float(config.soft_cap or 0),
                config.sliding_window or NO_WINDOW,
                int(config.causal),
                *((self.out, 0) if self.sinks is None else (self.sinks, 1)),
            ),
            triton_type(batch.shared.tiles.dtype),
            **tile.options,
        )


@triton.jit(
    do_not_specialize=[
        "slots",
        "kv_heads",
        "group",
        "groups",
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
    runs: tl.tensor,
    max_run: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    window: tl.tensor,
    causal: tl.tensor,
    sinks: tl.tensor,
    has_sinks: tl.tensor,
    TYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """With `weights`, each split writes its result to `out` and its log-sum-exp there."""
    span_index = tl.program_id(0).to(tl.int64)
    span, run = spans + span_index * SPAN_WORDS, runs + tl.program_id(1) * 3
    count, start = tl.load(span + COUNT).to(tl.int32), tl.load(span + START).to(tl.int32)
    blocks = tl.load(span + BLOCKS).to(tl.pointer_type(tl.int32))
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
    highest, total = tl.load(sinks + head, has_sink, other=LOWEST), has_sink.to(tl.float32)
    result = tl.full((ROWS, DEPTH), 0.0, tl.float32)
    for first in range(low, high, COLUMNS):
        position = first + tl.arange(0, COLUMNS)
        block = tl.load(blocks + position // BLOCK * groups + group, position < high, other=0)
        slot = (block.to(tl.int64) * BLOCK + position % BLOCK)[:, None]
        places = slot * slot_stride + kv_head * size + feature
        is_held = (position[:, None] < high) & (slot < slots) & (feature < size)
        key, value = tl.load(keys + places, is_held, other=0), tl.load(values + places, is_held, other=0)
        if keys.dtype.element_ty == tl.uint8:
            key, value = from_fp8(key).to(TYPE), from_fp8(value).to(TYPE)

        scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
        if soft_cap > 0:
            scores = soft_cap * (2 / (1 + tl.exp(scores * (-2 / soft_cap))) - 1)
        distance = start + token - position[None, :]
        is_seen = (position[None, :] < high) & (distance < window) & ((distance >= 0) | (causal == 0))
        scores = tl.where(is_seen, scores, -float("inf"))

        new_highest = tl.maximum(highest, tl.max(scores, 1, keep_dims=True))
        shares, decay = tl.exp(scores - new_highest), tl.exp(highest - new_highest)
        total = total * decay + tl.sum(shares, 1, keep_dims=True)
        result = tl.dot(shares.to(TYPE), value, result * decay, input_precision="ieee")
        highest = new_highest

    if keys.dtype.element_ty == tl.uint8:
        result *= tl.load(cache_scales + kv_heads + kv_head)
    if weights is None:
        tl.store(out + row * out_stride + head * size + feature, result / total, inside)
    else:
        part = (span_index * heads + head) * splits + tl.program_id(2)
        tl.store(out + part * size + feature, result / total, inside)
        tl.store(weights + part, highest + tl.log(total), is_query)


@triton.jit(do_not_specialize=["count", "heads", "splits"])
def _merge_splits(
    spans: tl.tensor,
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
    query = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    span = spans + query // heads * SPAN_WORDS
    is_query = tl.load(span + COUNT, query < count * heads, other=0) > 0
    split, feature = tl.arange(0, SPLITS)[None, :], tl.arange(0, DEPTH)[None, :]
    part = query * splits + split
    logs = tl.load(weights + part, is_query & (split < splits), other=-float("inf"))
    shares = tl.exp(logs - tl.max(logs, 1, keep_dims=True))
    # A split without keys wrote no result.
    inside = (logs != -float("inf"))[:, :, None] & (feature < size)[:, None, :]
    results = tl.load(parts + part[:, :, None] * size + feature[:, None, :], inside, other=0.0)
    joined = tl.sum(results * shares[:, :, None], 1) / tl.sum(shares, 1, keep_dims=True)
    row = tl.load(span + FIRST, is_query, other=0)
    tl.store(out + row * out_stride + query % heads * size + feature, joined, is_query & (feature < size))
