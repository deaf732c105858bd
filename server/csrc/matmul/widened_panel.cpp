#include "matmul/widened_panel.h"

#include "matmul/codecs.h"

namespace graft::GRAFT_VARIANT {
namespace {

constexpr int kPanel = Matrix::kPanel;

// As much of a panel as stays in the cache once it is widened: some whole groups, or a part of one.
struct Piece {
  static constexpr int kDepth = 256, kMostGroups = kDepth / 16;

  int first_group, groups;
  // In operands, within each group.
  int first, length;
  bool ends_group, has_zeros;
  alignas(kCacheLine) float operands[kDepth][kPanel], scales[kMostGroups][kPanel], zeros[kMostGroups][kPanel];
};

// What the rows carry from one piece to the next.
struct Carried {
  alignas(kCacheLine) float totals[kMostWidenedRows][kPanel], group_sums[kMostWidenedRows][kPanel];
};

// Reads on from `next`, and returns where it has got to.
template <class Codec>
const std::byte* widen(const std::byte* next, size_t width, const Quantization& quantization, Piece& piece) {
  constexpr int kLineOperands = Codec::kInputs / Codec::kSpan;
  auto* operands = piece.operands;
  for (int group = 0; group < piece.groups; ++group) {
    if (piece.first == 0) {
      for (size_t i = 0; i < width; i += kLanes) {
        store(piece.scales[group] + i, load(reinterpret_cast<const float*>(next) + i));
        if constexpr (Codec::kZeroBytes) {
          store(piece.zeros[group] + i, load_zeros<Codec>(next + width * sizeof(float), i));
        }
      }
      next += width * (sizeof(float) + Codec::kZeroBytes);
    }
    for (auto* const end = operands + piece.length; operands < end;
         operands += kLineOperands, next += 4 * Codec::kLines * width) {
      for (size_t i = 0; i < width; i += kLanes) {
        // A copy, which the stores cannot change, is read only once.
        const auto lines = [&] {
          std::array<Bits, Codec::kLines> copy;
          for (int line = 0; line < Codec::kLines; ++line)
            copy[line] = read<Bits>(next + 4 * (line * width + i));
          return copy;
        }();
#pragma GCC unroll 32
        for (int first = 0; first < kLineOperands; first += Codec::kStep) {
          const auto values = Codec::dequantize(reinterpret_cast<const std::byte*>(&lines), sizeof(Bits),
                                                first, quantization);
          GRAFT_UNROLL
          for (int k = 0; k < Codec::kStep; ++k) write(operands[first + k] + i, values[k]);
        }
      }
    }
  }
  return next;
}

template <class Operands, int Rows, int Strips>
__attribute__((noinline)) void add_piece(const PanelMatmul& job, const Quantization& quantization,
                                         const Piece& piece, Carried& carried, int row, int column,
                                         Lookahead& lookahead) {
  constexpr int Vecs = Strips * kStripVecs;
  const size_t stride = job.x_stride;
  const float* x =
      job.x + row * stride + piece.first_group * (quantization.group / Operands::kSpan) + piece.first;
  const float* input_sums = job.x + row * stride + quantization.columns() + piece.first_group;
  const float* w = piece.operands[0] + column;
  float* const totals = carried.totals[row] + column;
  float* const group_sums = carried.group_sums[row] + column;
  Lookahead ahead = lookahead;

  for (int group = 0; group < piece.groups; ++group) {
    Vec sums[Rows][Vecs];
    const auto at = [](int r, int v) { return r * kPanel + v * kLanes; };
    for_each_sum(sums, [](Vec& sum, int, int) { sum = Vec{}; });
    if (piece.first) for_each_sum(sums, [&](Vec& sum, int r, int v) { sum = load(group_sums + at(r, v)); });
    for (const float* const end = x + piece.length; x < end; x += 2, w += 2 * kPanel) {
      ahead.advance<1>();
      if constexpr (Operands::kSpan == 2) ahead.prefetch_line();
      GRAFT_UNROLL
      for (int i = 0; i < 2; ++i) {
        add_outer_product(
            sums, [&](int r) { return read<typename Operands::Factor>(x + r * stride + i); },
            [&](int v) { return read<typename Operands::Operand>(w + at(i, v)); });
      }
    }
    if (!piece.ends_group) {
      for_each_sum(sums, [&](Vec sum, int r, int v) { store(group_sums + at(r, v), sum); });
      break;
    }
    if (piece.has_zeros) {
      for_each_sum(sums, [&](Vec& sum, int r, int v) __attribute__((always_inline)) {
        sum =
            fma(splat(-input_sums[r * stride + group]), load(piece.zeros[group] + column + v * kLanes), sum);
      });
    }
    for_each_sum(sums, [&](Vec sum, int r, int v) __attribute__((always_inline)) {
      const Vec scale = load(piece.scales[group] + column + v * kLanes);
      store(totals + at(r, v), fma(scale, sum, load(totals + at(r, v))));
    });
  }
  lookahead = ahead;
}

template <class Operands>
__attribute__((noinline)) void add_piece(const PanelMatmul& job, const Quantization& quantization, int width,
                                         const Piece& piece, Carried& carried, Lookahead& lookahead) {
  cover_rows(job.rows, width, [&]<int Rows, int Strips>(int row, int column) {
    add_piece<Operands, Rows, Strips>(job, quantization, piece, carried, row, column, lookahead);
  });
}

template <class Codec>
void add_pieces(const PanelMatmul& job, const Matrix& matrix, int panel, Piece& piece, Carried& carried) {
  using Operands = std::conditional_t<Codec::kSpan == 1, FloatOperands, PairOperands>;
  const Quantization& quantization = *matrix.quantization;
  const int width = matrix.panel_width(panel), group = quantization.group / Codec::kSpan;
  const int tiles = ceil_div(job.rows, kTileRows) * ceil_div(width / kStrip, widest_tile(kTileRows));
  const std::byte* next = matrix.panel(panel);
  // Each tile fetches its share of the next piece's codes, once for every two operands.
  const int step = ceil_div(matrix.panel_bytes(panel) / quantization.groups * 2, group * tiles);
  Lookahead ahead{next, size_t(step), job.prefetch_lines.begin(), job.prefetch_lines.end()};
  piece.has_zeros = Codec::kZeroBytes;
  for (piece.first_group = 0; piece.first_group < quantization.groups; piece.first_group += piece.groups) {
    piece.groups = std::clamp(Piece::kDepth / group, 1, quantization.groups - piece.first_group);
    for (piece.first = 0; piece.first < group; piece.first += piece.length) {
      piece.length = std::min(Piece::kDepth, group - piece.first);
      piece.ends_group = piece.first + piece.length == group;
      ahead.next = next = widen<Codec>(next, width, quantization, piece);
      add_piece<Operands>(job, quantization, width, piece, carried, ahead);
    }
  }
}

}  // namespace

void matmul_widened_panel(const PanelMatmul& job, const Matrix& matrix, int panel) {
  Piece piece;
  Carried carried;
  std::fill_n(carried.totals[0], job.rows * kPanel, 0.0f);
  with_codec(*matrix.quantization,
             [&]<class Codec>() { add_pieces<Codec>(job, matrix, panel, piece, carried); });
  for (int row = 0; row < job.rows; ++row) {
    for (int column = 0; column < matrix.panel_width(panel); column += kStrip) {
      Vec totals[1][kStripVecs];
      for_each_sum(totals,
                   [&](Vec& total, int, int v) { total = load(carried.totals[row] + column + v * kLanes); });
      finish_tile(totals, job, matrix.panel_outputs(panel), row, column);
    }
  }
}

}  // namespace graft::GRAFT_VARIANT
