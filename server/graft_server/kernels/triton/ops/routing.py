"""Sends tokens to experts and back, all on the device. A pair is one choice: token * top_k + choice."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from graft_server.kernels.triton.batch import BLOCK_TABLE, TOKEN_WORDS
from graft_server.kernels.triton.tiles import MAX_EXPERTS, Tiles

LOWEST = tl.constexpr(-3e38)


@dataclass(frozen=True)
class Routing:
    top_k: int
    # For each pair, its expert and its weight in the token's sum.
    experts: Tensor
    shares: Tensor
    # [tokens, experts]: the pair that joins the two, or -1.
    pairs: Tensor
    # [experts, tokens]: each expert's pairs, of which the first `counts` hold.
    members: Tensor
    counts: Tensor


def route(scores: Tensor, tokens: Tensor, top_k: int, renormalize: bool, tiles: Tiles) -> Routing:
    count, experts = scores.shape

    def indices(*shape: int) -> Tensor:
        return scores.new_empty(shape, dtype=torch.int32)

    chosen, shares = indices(count * top_k), scores.new_empty(count * top_k)
    pairs, members, counts = indices(count, experts), indices(experts, count), indices(experts)
    rows = tiles.rows(1, count)
    _topk_softmax[(triton.cdiv(count, rows),)](
        scores, tokens, chosen, shares, pairs, count, experts, top_k, int(renormalize), rows, MAX_EXPERTS
    )
    _sort_by_expert[(experts,)](pairs, members, counts, count, experts, 1024)
    return Routing(top_k, chosen, shares, pairs, members, counts)


def to_every_expert(count: int, experts: int, like: Tensor) -> Routing:
    """Each token has a row for each expert. It has no weights, so it is not for `combine`."""
    pairs = torch.arange(count * experts, dtype=torch.int32, device=like.device)
    by_token, counts = pairs.view(count, experts), pairs.new_full((experts,), count)
    return Routing(experts, pairs % experts, like.new_empty(0), by_token, by_token.T.contiguous(), counts)


def combine(results: Tensor, routing: Routing, out: Tensor, tiles: Tiles) -> None:
    grid, shape = tiles.pointwise(*out.shape)
    _combine[grid](results, routing.shares, out, *out.shape, routing.top_k, **shape)


@triton.jit(do_not_specialize=["count", "experts", "top_k", "renormalize"])
def _topk_softmax(
    scores: tl.tensor,
    tokens: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    pairs: tl.tensor,
    count: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    renormalize: tl.tensor,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, LANES)[None, :]
    inside = (token < count) & (expert < experts)
    raw = tl.load(scores + token * experts + expert, inside, other=0.0)
    # A broken token must still choose experts that exist. Its shares stay NaN.
    left = tl.where(expert < experts, tl.where(raw > LOWEST, raw, LOWEST), -float("inf"))
    weights = tl.where(expert < experts, tl.exp(raw - tl.max(left, 1, keep_dims=True)), 0.0)

    choice = tl.full((ROWS, LANES), -1, tl.int32)
    for place in range(top_k):
        is_best = left == tl.max(left, 1, keep_dims=True)
        taken = expert == tl.min(tl.where(is_best, expert, LANES), 1, keep_dims=True)
        choice = tl.where(taken, place, choice)
        left = tl.where(taken, -float("inf"), left)

    total = tl.sum(tl.where((choice >= 0) | (renormalize == 0), weights, 0.0), 1, keep_dims=True)
    pair = token * top_k + choice
    tl.store(chosen + pair, expert, inside & (choice >= 0))
    tl.store(shares + pair, weights / total, inside & (choice >= 0))
    # Padding joins no expert, which would have to be read for nothing.
    is_real = tl.load(tokens + token * TOKEN_WORDS + BLOCK_TABLE, token < count, other=-1) >= 0
    tl.store(pairs + token * experts + expert, tl.where(is_real & (choice >= 0), pair, -1), inside)


@triton.jit(do_not_specialize=["count", "experts"])
def _sort_by_expert(
    pairs: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    count: tl.tensor,
    experts: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    expert = tl.program_id(0).to(tl.int64)
    found = 0
    for first in range(0, count, ROWS):
        token = first + tl.arange(0, ROWS).to(tl.int64)
        pair = tl.load(pairs + token * experts + expert, token < count, other=-1)
        is_member = (pair >= 0).to(tl.int32)
        tl.store(members + expert * count + found + tl.cumsum(is_member, 0) - 1, pair, pair >= 0)
        found += tl.sum(is_member, 0)
    tl.store(counts + expert, found)


@triton.jit(do_not_specialize=["count", "top_k"])
def _combine(
    results: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    top_k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (token < count) & (column < width)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for choice in range(top_k):
        pair = token * top_k + choice
        share = tl.load(shares + pair, token < count, other=0.0)
        total += share * tl.load(results + pair * width + column, inside, other=0.0)
    tl.store(out + token * width + column, total, inside)
