"""RoPE, fused with the write to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from graft_server.kernels.reference.attention import CacheMemory, PagedCache
from graft_server.kernels.triton.batch import TritonBatch
from graft_server.kernels.triton.dtypes import to_fp8
from graft_server.kernels.triton.ops.attention import BLOCK, cache_tensors
from graft_server.kernels.triton.tables import BLOCK_TABLE, POSITION, TOKEN_WORDS
from graft_server.kernels.triton.tiles import cdiv, next_power_of_2


def rope_and_cache(
    qkv: Tensor, cos_sin: Tensor | None, cache: PagedCache, interleaved: bool, batch: TritonBatch
) -> None:
    size = cache.keys.shape[2]
    heads, pairs = qkv.shape[1] // size, max(32, next_power_of_2(size) // 2)
    rows = batch.shared.tiles.rows(8, len(qkv) * heads)
    rotary = (qkv, 0) if cos_sin is None else (cos_sin, cos_sin.shape[1] // 2)
    _rope_and_cache[(cdiv(len(qkv) * heads, rows),)](
        *(qkv, qkv.stride(0), len(qkv), heads, batch.tables.tokens, *rotary, int(interleaved)),
        *(
            *cache_tensors(cache),
            *cache.keys.shape,
            cache.keys.stride(0),
            cache.group,
            batch.shared.cache_groups,
            rows,
            pairs,
        ),
    )


def rope(queries: Tensor, cos_sin: Tensor, size: int, batch: TritonBatch) -> None:
    """With no KV heads, nothing is written to the cache that it is given."""
    nothing = queries.new_empty(2, 0, 0, size, dtype=batch.shared.tiles.dtype)
    rope_and_cache(queries, cos_sin, PagedCache(CacheMemory(nothing.unbind()), queries), False, batch)


@triton.jit(
    do_not_specialize=[
        "count",
        "heads",
        "rotary_pairs",
        "interleaved",
        "slots",
        "kv_heads",
        "group",
        "groups",
    ]
)
def _rope_and_cache(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    cos_sin: tl.tensor,
    rotary_pairs: tl.tensor,
    interleaved: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cache_scales: tl.tensor,
    slots: tl.tensor,
    kv_heads: tl.tensor,
    size: tl.tensor,
    slot_stride: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A row is one head of one token. A thread holds both features of a pair, so it can write in place."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head, pair = row // heads, row % heads, tl.arange(0, PAIRS)[None, :]
    first_key, first_value = heads - 2 * kv_heads, heads - kv_heads
    is_apart = (pair < rotary_pairs) & (interleaved == 0)
    first, second = tl.where(is_apart, pair, 2 * pair), tl.where(is_apart, pair + rotary_pairs, 2 * pair + 1)
    has_first, has_second = (token < count) & (first < size), (token < count) & (second < size)
    features = qkv + token * qkv_stride + head * size
    x, y = tl.load(features + first, has_first, other=0.0), tl.load(features + second, has_second, other=0.0)

    rotates = (token < count) & (head < first_value) & (pair < rotary_pairs)
    cosines = cos_sin + token * 2 * rotary_pairs + pair
    cosine, sine = tl.load(cosines, rotates, other=1.0), tl.load(cosines + rotary_pairs, rotates, other=0.0)
    x, y = tl.where(rotates, x * cosine - y * sine, x), tl.where(rotates, y * cosine + x * sine, y)
    tl.store(features + first, x, rotates & (head < first_key))
    tl.store(features + second, y, rotates & (head < first_key))

    if keys.dtype.element_ty == tl.uint8:
        scale = tl.load(cache_scales + head - first_key, head >= first_key, other=1.0)
        x, y = to_fp8(x / scale), to_fp8(y / scale)
    position = tl.load(tokens + token * TOKEN_WORDS + POSITION, token < count, other=0)
    address = tl.load(tokens + token * TOKEN_WORDS + BLOCK_TABLE, token < count, other=-1)
    entry = address.to(tl.pointer_type(tl.int64)) + position // BLOCK * groups + group
    slot = tl.load(entry, address > 0, other=-1) * BLOCK + position % BLOCK
    is_cached = (head >= first_key) & (slot >= 0) & (slot < slots)
    is_key, is_value = is_cached & (head < first_value), is_cached & (head >= first_value)
    place = slot * slot_stride + tl.where(head < first_value, head - first_key, head - first_value) * size
    tl.store(keys + place + first, x, is_key & has_first)
    tl.store(keys + place + second, y, is_key & has_second)
    tl.store(values + place + first, x, is_value & has_first)
    tl.store(values + place + second, y, is_value & has_second)
