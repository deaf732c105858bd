"""RoPE, fused with the write to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from graft_server.kernels.reference.attention import PagedCache
from graft_server.kernels.triton.batch import BLOCK_TABLE, POSITION, TOKEN_WORDS, StepBatch
from graft_server.kernels.triton.dtypes import to_fp8
from graft_server.kernels.triton.ops.attention import BLOCK, stored


def rotate_and_cache(
    qkv: Tensor, angles: Tensor | None, cache: PagedCache, interleaved: bool, batch: StepBatch
) -> None:
    size = cache.keys.shape[2]
    heads, pairs = qkv.shape[1] // size, max(32, triton.next_power_of_2(size) // 2)
    rows = batch.device.tiles.rows(8, len(qkv) * heads)
    turning = (qkv, 0) if angles is None else (angles, angles.shape[1] // 2)
    _rotate_and_cache[(triton.cdiv(len(qkv) * heads, rows),)](
        *(qkv, qkv.stride(0), len(qkv), heads, batch.tables.tokens, *turning, int(interleaved)),
        *(*stored(cache), *cache.keys.shape, cache.group, cache.groups, rows, pairs),
    )


@triton.jit(
    do_not_specialize=[
        "count",
        "heads",
        "turning_pairs",
        "interleaved",
        "slots",
        "kv_heads",
        "group",
        "groups",
    ]
)
def _rotate_and_cache(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    angles: tl.tensor,
    turning_pairs: tl.tensor,
    interleaved: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cache_scales: tl.tensor,
    slots: tl.tensor,
    kv_heads: tl.tensor,
    size: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A row is one head of one token. A thread holds both features of a pair, so it can write in place."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head, pair = row // heads, row % heads, tl.arange(0, PAIRS)[None, :]
    first_key, first_value = heads - 2 * kv_heads, heads - kv_heads
    is_apart = (pair < turning_pairs) & (interleaved == 0)
    first, second = tl.where(is_apart, pair, 2 * pair), tl.where(is_apart, pair + turning_pairs, 2 * pair + 1)
    has_first, has_second = (token < count) & (first < size), (token < count) & (second < size)
    features = qkv + token * qkv_stride + head * size
    x, y = tl.load(features + first, has_first, other=0.0), tl.load(features + second, has_second, other=0.0)

    turns = (token < count) & (head < first_value) & (pair < turning_pairs)
    cosines = angles + token * 2 * turning_pairs + pair
    cosine, sine = tl.load(cosines, turns, other=1.0), tl.load(cosines + turning_pairs, turns, other=0.0)
    x, y = tl.where(turns, x * cosine - y * sine, x), tl.where(turns, y * cosine + x * sine, y)
    tl.store(features + first, x, turns & (head < first_key))
    tl.store(features + second, y, turns & (head < first_key))

    if keys.dtype.element_ty == tl.uint8:
        scale = tl.load(cache_scales + head - first_key, head >= first_key, other=1.0)
        x, y = to_fp8(x / scale), to_fp8(y / scale)
    position = tl.load(tokens + token * TOKEN_WORDS + POSITION, token < count, other=0)
    address = tl.load(tokens + token * TOKEN_WORDS + BLOCK_TABLE, token < count, other=-1)
    entry = address.to(tl.pointer_type(tl.int32)) + position // BLOCK * groups + group
    slot = tl.load(entry, address > 0, other=-1).to(tl.int64) * BLOCK + position % BLOCK
    is_cached = (head >= first_key) & (slot >= 0) & (slot < slots)
    is_key, is_value = is_cached & (head < first_value), is_cached & (head >= first_value)
    place = (slot * kv_heads + tl.where(head < first_value, head - first_key, head - first_value)) * size
    tl.store(keys + place + first, x, is_key & has_first)
    tl.store(keys + place + second, y, is_key & has_second)
    tl.store(values + place + first, x, is_value & has_first)
    tl.store(values + place + second, y, is_value & has_second)
