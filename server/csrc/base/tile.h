// The shape of the register tiles that matmuls and attention share.
#pragma once

#include "base/simd.h"

namespace graft::GRAFT_VARIANT {

constexpr int kTileRows = 6;
// Columns come in strips, which are a whole number of vectors on every instruction set.
constexpr int kStrip = 16;
constexpr int kStripVecs = kStrip / kLanes;

constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }
constexpr int round_up(int count, int unit) { return ceil_div(count, unit) * unit; }

// Calls body.operator()<N>() with N = min(count, Most).
template <int Most, class Body>
GRAFT_INLINE void with_constant(int count, Body&& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body.template operator()<Most>();
}

constexpr int widest_tile(int rows) { return std::clamp(kAccumulators / (rows * kStripVecs), 1, 4); }

// Covers `strips` with tiles as wide as the registers allow: body.operator()<Strips>(first).
template <int Rows, class Body>
GRAFT_INLINE void for_each_tile(int strips, Body&& body) {
  constexpr int widest = widest_tile(Rows);
  for (int first = 0; first < strips; first += widest) {
    with_constant<widest>(strips - first, [&]<int Strips>() { body.template operator()<Strips>(first); });
  }
}

// sums[r][v] += left(r) * right(v). Each sum grows in the order of the calls whatever the tile's
// shape, which is what makes a row's result independent of its batch.
template <int Rows, int Vecs, class Left, class Right>
GRAFT_INLINE void add_outer_product(Vec (&sums)[Rows][Vecs], Left left, Right right) {
  decltype(right(0)) columns[Vecs];
  GRAFT_UNROLL
  for (int v = 0; v < Vecs; ++v) columns[v] = right(v);
  GRAFT_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const auto factor = splat(left(r));
    GRAFT_UNROLL
    for (int v = 0; v < Vecs; ++v) add_product(sums[r][v], factor, columns[v]);
  }
}

template <class Sum, int Rows, int Vecs, class Body>
GRAFT_INLINE void for_each_sum(Sum (&sums)[Rows][Vecs], Body body) {
  GRAFT_UNROLL
  for (int r = 0; r < Rows; ++r) {
    GRAFT_UNROLL
    for (int v = 0; v < Vecs; ++v) body(sums[r][v], r, v);
  }
}

}  // namespace graft::GRAFT_VARIANT
