"""Sends tokens to experts and back, all on the device. A pair is one choice: token * top_k + choice."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from graft_server.kernels.triton.tables import BLOCK_TABLE, TOKEN_WORDS, Tables
from graft_server.kernels.triton.tiles import MAX_EXPERTS, Tiles, cdiv

LOWEST = tl.constexpr(-3e38)


@dataclass(frozen=True)
class Routing:
    top_k: int
    # For each pair, its expert and its weight in the token's sum.
    experts: Tensor
    shares: Tensor
    # [experts, tokens]: each expert's pairs, of which the first `counts` hold. They are sorted by adapter.
    members: Tensor
    counts: Tensor
    # [experts, tokens + 1]: how many of an expert's members come before each place of `Tables.by_adapter`.
    members_before: Tensor

    @property
    def num_tokens(self) -> int:
        return self.members.shape[1]

    def members_on_host(self) -> list[tuple[int, Tensor]]:
        """Each expert that has any, with its pairs. This waits for the device."""
        counts = enumerate(self.counts.tolist())
        return [(expert, self.members[expert, :count].long()) for expert, count in counts if count]


def route(scores: Tensor, tables: Tables, top_k: int, renormalize: bool, tiles: Tiles) -> Routing:
    count, experts = scores.shape

    def indices(*shape: int) -> Tensor:
        return scores.new_empty(shape, dtype=torch.int32)

    chosen, shares = indices(count * top_k), scores.new_empty(count * top_k)
    # The pair that joins a token and an expert, or -1.
    pairs = indices(count, experts)
    members, counts, before = indices(experts, count), indices(experts), indices(experts, count + 1)
    rows = tiles.rows(1, count)
    _topk_softmax[(cdiv(count, rows),)](
        scores,
        tables.tokens,
        chosen,
        shares,
        pairs,
        count,
        experts,
        top_k,
        int(renormalize),
        rows,
        MAX_EXPERTS,
    )
    _sort_by_expert[(experts,)](pairs, tables.by_adapter, members, counts, before, count, experts, 1024)
    return Routing(top_k, chosen, shares, members, counts, before)


def to_every_expert(tables: Tables, experts: int) -> Routing:
    """Each token has a row for each expert. It has no weights, so it is not for `combine`."""
    order, count = tables.by_adapter.int(), len(tables.by_adapter)
    places = torch.arange(max(count + 1, experts), dtype=torch.int32, device=order.device)
    members, before = order * experts + places[:experts, None], places[: count + 1].repeat(experts, 1)
    no_shares, counts = order.new_empty(0, dtype=torch.float32), order.new_full((experts,), count)
    return Routing(experts, places[:experts].repeat(count), no_shares, members, counts, before)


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
    by_adapter: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    members_before: tl.tensor,
    count: tl.tensor,
    experts: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    expert = tl.program_id(0).to(tl.int64)
    found = 0
    for first in range(0, count + 1, ROWS):
        place = first + tl.arange(0, ROWS)
        token = tl.load(by_adapter + place, place < count, other=0)
        pair = tl.load(pairs + token * experts + expert, place < count, other=-1)
        is_member = (pair >= 0).to(tl.int32)
        before = found + tl.cumsum(is_member, 0) - is_member
        tl.store(members + expert * count + before, pair, pair >= 0)
        tl.store(members_before + expert * (count + 1) + place, before, place <= count)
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
        total += share * tl.load(results + pair * width + column, inside, other=0.0).to(tl.float32)
    tl.store(out + token * width + column, total, inside)
