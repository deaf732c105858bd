// The innermost matmul: some rows times one packed panel.
#pragma once

#include <span>

#include "matmul/matrix.h"

namespace graft::GRAFT_VARIANT {

struct PanelMatmul {
  const float* x;
  // The same rows in bfloat16, padded to an even length and stride, or null to use `x`.
  const BFloat16* rounded;
  size_t x_stride;
  int rows;
  float* out;
  size_t out_stride;
  // Without a scale, out = x W^T + bias. With one, out += scale * x W^T.
  const float* bias = nullptr;
  std::optional<float> scale = {};
  // Cache lines that are needed next, to fetch while this matmul keeps the core busy.
  std::span<const std::byte* const> prefetch_lines = {};
};

// Stands for bfloat16 weights that meet bfloat16 inputs.
struct Pairs {};

// Fetches the memory after a panel, spread evenly over the tiles that work on this one.
struct Lookahead {
  const std::byte* next;
  size_t step;
  std::span<const std::byte* const>::iterator next_line, lines_end;

  template <int Lines>
  GRAFT_INLINE void advance() {
    GRAFT_UNROLL
    for (int line = 0; line < Lines; ++line, next += step) prefetch(next);
  }
  GRAFT_INLINE void prefetch_line() {
    if (next_line != lines_end) prefetch(*next_line++);
  }
};

template <int Rows, int Vecs>
GRAFT_INLINE void finish_tile(Vec (&sums)[Rows][Vecs], const PanelMatmul& job, int panel_outputs, int row,
                              int column) {
  const int outputs = panel_outputs - column;
  const size_t out_stride = job.out_stride;
  float* const out = job.out + row * out_stride + column;
  const float* const bias = job.bias;
  const bool adds = job.scale.has_value();
  const Vec scale = splat(job.scale.value_or(1));
  const auto finish = [&](Vec sum, int r, int v, int count) __attribute__((always_inline)) {
    float* to = out + r * out_stride + v * kLanes;
    if (adds) sum = fma(scale, sum, load(to, count));
    if (bias) sum += load(bias + column + v * kLanes, count);
    store(to, sum, count);
  };
  if (outputs >= Vecs * kLanes) {
    for_each_sum(sums,
                 [&](Vec sum, int r, int v) __attribute__((always_inline)) { finish(sum, r, v, kLanes); });
    return;
  }
  Vec ragged[Rows * Vecs];
  for_each_sum(sums, [&](Vec sum, int r, int v) { ragged[r * Vecs + v] = sum; });
#pragma GCC unroll 1
  for (int i = 0; i < Rows * Vecs; ++i) finish(ragged[i], i / Vecs, i % Vecs, outputs - i % Vecs * kLanes);
}

template <class T, int Rows, int Strips>
__attribute__((noinline)) void matmul_tile(const PanelMatmul& job, const Matrix& matrix, int panel, int row,
                                           int column, Lookahead& lookahead) {
  constexpr int Vecs = Strips * kStripVecs;
  const int inputs = matrix.inputs, width = matrix.panel_width(panel);
  const size_t stride = job.x_stride;
  const float* x = job.x + row * stride;
  Lookahead ahead = lookahead;
  Vec sums[Rows][Vecs];
  for_each_sum(sums, [](Vec& sum, int, int) { sum = Vec{}; });

  if constexpr (std::is_same_v<T, Pairs>) {
    const size_t padded = round_up(stride, 2);
    const BFloat16* pairs = job.rounded + row * padded;
    const uint32_t* w = reinterpret_cast<const uint32_t*>(matrix.panel(panel)) + column;
    for (const BFloat16* const end = pairs + inputs; pairs < end; pairs += 2, w += width) {
      ahead.advance<Strips>();
      if constexpr (Rows > 1) ahead.prefetch_line();
      add_outer_product(
          sums, [&](int r) { return read<uint32_t>(pairs + r * padded); },
          [&](int v) { return read<Bits>(w + v * kLanes); });
    }
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const uint32_t* w = reinterpret_cast<const uint32_t*>(matrix.panel(panel)) + column;
    const auto even = [&](int v) { return (Vec)(read<Bits>(w + v * kLanes) << 16); };
    const auto odd = [&](int v) { return (Vec)(read<Bits>(w + v * kLanes) & 0xffff0000); };
    for (const float* const end = x + inputs / 2 * 2; x < end; x += 2, w += width) {
      ahead.advance<Strips>();
      add_outer_product(sums, [&](int r) { return x[r * stride]; }, even);
      // Makes the compiler load the pairs again: keeping them would push sums out of registers.
      asm("" : "+r"(w));
      add_outer_product(sums, [&](int r) { return x[r * stride + 1]; }, odd);
    }
    if (inputs % 2) add_outer_product(sums, [&](int r) { return x[r * stride]; }, even);
  } else {
    const T* w = reinterpret_cast<const T*>(matrix.panel(panel)) + column;
    for (const float* const end = x + inputs; x < end; ++x, w += width) {
      ahead.advance<ceil_div(Strips * kStrip * sizeof(T), 64)>();
      add_outer_product(
          sums, [&](int r) { return x[r * stride]; }, [&](int v) { return load(w + v * kLanes); });
    }
  }
  lookahead = ahead;

  finish_tile(sums, job, matrix.panel_outputs(panel), row, column);
}

// Calls body.operator()<Rows, Strips>(row, column) for each tile.
template <class Body>
GRAFT_INLINE void cover_rows(int all_rows, int width, Body&& body) {
  for (int tiles = ceil_div(all_rows, kTileRows), row = 0; tiles > 0; --tiles) {
    // Even tiles: seven rows run faster as four and three than as six and one.
    const int rows = ceil_div(all_rows - row, tiles);
    with_constant<kTileRows>(rows, [&]<int Rows>() {
      for_each_tile<Rows>(width / kStrip, [&]<int Strips>(int strip) {
        body.template operator()<Rows, Strips>(row, strip * kStrip);
      });
    });
    row += rows;
  }
}

// The same with a lookahead as the last argument.
template <class Body>
GRAFT_INLINE void cover_panel(const PanelMatmul& job, const Matrix& matrix, int panel, Body&& body) {
  const int width = matrix.panel_width(panel), tiles = ceil_div(job.rows, kTileRows);
  // A panel that is read once needs only a short lead, which wastes little at the end of a thread's share.
  const bool read_once = tiles == 1 && widest_tile(job.rows) * kStrip >= width;
  const size_t bytes = matrix.panel_bytes(panel), lead = read_once ? std::min<size_t>(bytes, 4096) : bytes;
  Lookahead lookahead{matrix.panel(panel) + lead, size_t(ceil_div(kCacheLine, tiles)),
                      job.prefetch_lines.begin(), job.prefetch_lines.end()};
  cover_rows(job.rows, width, [&]<int Rows, int Strips>(int row, int column) {
    body.template operator()<Rows, Strips>(row, column, lookahead);
  });
}

inline void matmul_panel(const PanelMatmul& job, const Matrix& matrix, int panel) {
  const auto run = [&]<class T>() {
    cover_panel(job, matrix, panel, [&]<int Rows, int Strips>(int row, int column, Lookahead& lookahead) {
      matmul_tile<T, Rows, Strips>(job, matrix, panel, row, column, lookahead);
    });
  };
  if constexpr (kHasBf16Dot) {
    if (job.rounded && matrix.type == Type::bfloat16) return run.template operator()<Pairs>();
  }
  with_type(matrix.type, run);
}

}  // namespace graft::GRAFT_VARIANT
