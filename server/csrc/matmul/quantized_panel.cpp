#include "matmul/quantized_panel.h"

#include "matmul/codecs.h"
#include "matmul/integer_panel.h"
#include "matmul/widened_panel.h"

namespace graft::GRAFT_VARIANT {
namespace {

// Puts the next 32 bits of one output's codes into a line.
template <class Codec>
GRAFT_INLINE void pack_word(uint32_t word, uint8_t* line, int column) {
  if constexpr (requires { Codec::place(0, 0); }) {
    GRAFT_UNROLL
    for (int i = 0; i < Codec::kInputs; ++i) {
      const int place = column / kLanes * kLanes * 32 + Codec::place(column % kLanes, i);
      line[place / 8] |= (word >> Codec::kBits * i & ((1 << Codec::kBits) - 1)) << place % 8;
    }
  } else {
    write(line + 4 * column, word);
  }
}

template <class Codec>
void pack_output(const Source& source, int output, uint8_t* panel, int column, int width) {
  const Quantization& quantization = *source.quantization;
  const uint8_t* codes =
      static_cast<const uint8_t*>(source.data) + size_t(output) * quantization.columns() * Codec::kBits / 8;
  for (int group = 0; group < quantization.groups; ++group) {
    const size_t index = size_t(output) * quantization.groups + group;
    write(panel + column * sizeof(float), source.scales[index] / Codec::kGain);
    panel += width * sizeof(float);
    if constexpr (Codec::kZeroBytes) {
      write(panel + column * Codec::kZeroBytes,
            static_cast<const typename Codec::Zero*>(source.zeros)[index]);
      panel += width * Codec::kZeroBytes;
    }
    for (int line = 0; line < quantization.group * Codec::kBits / 32;
         ++line, codes += 4, panel += 4 * width) {
      pack_word<Codec>(read<uint32_t>(codes), panel, column);
    }
  }
}

// Every sum grows input by input, whichever way the loops are nested.
template <class Codec, int Rows, int Vecs>
GRAFT_INLINE void add_inputs(Vec (&sums)[Rows][Vecs], const float* x, size_t stride, const std::byte*& lines,
                             size_t line_stride, int first, const Quantization& quantization) {
  // Makes the compiler load the lines again: keeping them would push sums out of registers.
  asm("" : "+r"(lines));
  const auto factor = [&](int r, int i) { return read<typename Codec::Factor>(x + r * stride + first + i); };
  std::array<typename Codec::Operand, Codec::kStep> values[Vecs];
  GRAFT_UNROLL
  for (int v = 0; v < Vecs; ++v) {
    values[v] = Codec::dequantize(lines + v * sizeof(Bits), line_stride, first, quantization);
    if constexpr (Rows <= 2) {
      GRAFT_UNROLL
      for (int i = 0; i < Codec::kStep * Rows; ++i) {
        const int r = i % Rows, input = i / Rows;
        if constexpr (Codec::kSpan == 1) {
          sums[r][v] = fma(splat(factor(r, input)), values[v][input], sums[r][v]);
        } else {
          add_product(sums[r][v], splat(factor(r, input)), values[v][input]);
        }
      }
    }
  }
  if constexpr (Rows > 2) {
    // There are no registers to spare for the values of several inputs.
    if constexpr (Codec::kStep > 1) asm("" : "+m"(values));
    GRAFT_UNROLL
    for (int i = 0; i < Codec::kStep; ++i) {
      add_outer_product(sums, [&](int r) { return factor(r, i); }, [&](int v) { return values[v][i]; });
    }
  }
}

template <class Codec, int Rows, int Vecs>
GRAFT_INLINE void add_lines(Vec (&sums)[Rows][Vecs], const float* x, size_t stride, const std::byte* lines,
                            size_t line_stride, const Quantization& quantization) {
  // Unrolling 16 or 32 inputs for every tile would add minutes to the build. One row gains most from it.
  constexpr int operands = Codec::kInputs / Codec::kSpan;
  if constexpr (operands <= 8 || Rows == 1) {
#pragma GCC unroll 32
    for (int first = 0; first < operands; first += Codec::kStep) {
      add_inputs<Codec>(sums, x, stride, lines, line_stride, first, quantization);
    }
  } else {
#pragma GCC unroll 1
    for (int first = 0; first < operands; first += Codec::kStep) {
      add_inputs<Codec>(sums, x, stride, lines, line_stride, first, quantization);
    }
  }
}

// A group's codes are summed as they are. Its zero and its scale are applied once, to the sum.
template <class Codec, int Rows, int Strips>
__attribute__((noinline)) void matmul_quantized_tile(const PanelMatmul& job, const Matrix& matrix, int panel,
                                                     int row, int column, Lookahead& lookahead) {
  constexpr int Vecs = Strips * kStripVecs;
  const Quantization& quantization = *matrix.quantization;
  const size_t width = matrix.panel_width(panel), stride = job.x_stride;
  const float* x = job.x + row * stride;
  const float* group_sums = x + quantization.columns();
  const std::byte* next = matrix.panel(panel);
  Lookahead ahead = lookahead;
  Vec totals[Rows][Vecs] = {};

  for (int group = 0; group < quantization.groups; ++group) {
    const float* scales = reinterpret_cast<const float*>(next) + column;
    const std::byte* zeros = next + width * sizeof(float);
    next += width * (sizeof(float) + Codec::kZeroBytes);
    ahead.advance<Strips + Codec::kZeroBytes * Strips / 4>();
    Vec sums[Rows][Vecs];
    for_each_sum(sums, [](Vec& sum, int, int) { sum = Vec{}; });
    for (const float* const end = x + quantization.group / Codec::kSpan; x < end;
         x += Codec::kInputs / Codec::kSpan, next += 4 * Codec::kLines * width) {
      ahead.advance<Codec::kLines * Strips>();
      add_lines<Codec>(sums, x, stride, next + 4 * column, 4 * width, quantization);
    }
    // Keeps the totals in memory, for the same reason.
    asm("" : "+m"(totals));
    for_each_sum(sums, [&](Vec sum, int r, int v) __attribute__((always_inline)) {
      if constexpr (Codec::kZeroBytes) {
        sum = fma(splat(-group_sums[r * stride + group]), load_zeros<Codec>(zeros, column + v * kLanes), sum);
      }
      totals[r][v] = fma(load(scales + v * kLanes), sum, totals[r][v]);
    });
  }
  lookahead = ahead;
  finish_tile(totals, job, matrix.panel_outputs(panel), row, column);
}

// In place: pairs end up in the first half of the row.
template <class Codec>
void stage_groups(const Quantization& quantization, float* staged) {
  if constexpr (!Codec::kZeroBytes && Codec::kSpan == 1) return;
  constexpr int period = std::max(kStrip, Codec::kInputs);
  float shrink[period];
  for (int i = 0; i < period; ++i) shrink[i] = 1 / Codec::boost(i % Codec::kInputs);
  for (int group = 0; group < quantization.groups; ++group) {
    Vec total{};
    for (int i = group * quantization.group; i < (group + 1) * quantization.group; i += kLanes) {
      const Vec factor = load(shrink + i % period), inputs = load(staged + i);
      if constexpr (Codec::kSpan == 1) {
        store(staged + i, inputs * factor);
        total += inputs;
      } else {
        BFloat16* const pairs = reinterpret_cast<BFloat16*>(staged) + i;
        store(pairs, inputs * factor);
        // The zeros must meet the same rounded inputs as the codes. The factor is a power of two.
        total += load(pairs) / factor;
      }
    }
    staged[quantization.columns() + group] = sum(total);
  }
}

}  // namespace

void set_table(Quantization& quantization, std::span<const float, 16> values) {
  with_codec(quantization, [&]<class Codec>() {
    if constexpr (requires { Codec::entry(0); }) {
      uint8_t low[sizeof(Bits)], high[sizeof(Bits)];
      for (size_t i = 0; i < sizeof(Bits); ++i) {
        const uint16_t entry = Codec::entry(values[i % 16]);
        low[i] = entry, high[i] = entry >> 8;
      }
      quantization.low_bytes = read<Bits>(low), quantization.high_bytes = read<Bits>(high);
    }
  });
}

void pack_quantized_panel(const Source& source, const Matrix& matrix, int panel) {
  if (matrix.quantization->is_integer()) return pack_integer_panel(source, matrix, panel);
  with_codec(*matrix.quantization, [&]<class Codec>() {
    for (int column = 0; column < matrix.panel_outputs(panel); ++column) {
      pack_output<Codec>(source, panel * Matrix::kPanel + column,
                         reinterpret_cast<uint8_t*>(matrix.panel(panel)), column, matrix.panel_width(panel));
    }
  });
}

void stage_row(const Matrix& matrix, const float* x, float* staged) {
  const Quantization& quantization = *matrix.quantization;
  if (quantization.order.empty()) {
    std::fill(std::copy_n(x, matrix.inputs, staged), staged + quantization.columns(), 0.0f);
  }
  for (size_t i = 0; i < quantization.order.size(); ++i) {
    staged[i] = quantization.order[i] < matrix.inputs ? x[quantization.order[i]] : 0;
  }
  if (quantization.is_integer()) return quantize_row(quantization, staged);
  with_codec(quantization, [&]<class Codec>() { stage_groups<Codec>(quantization, staged); });
}

void matmul_quantized_panel(const PanelMatmul& job, const Matrix& matrix, int panel) {
  if (matrix.quantization->is_integer()) return matmul_integer_panel(job, matrix, panel);
  // Integers are cheap enough to widen for each of two tiles.
  const int tiles = matrix.quantization->zero_bytes() ? 2 : 1;
  if (job.rows > tiles * kTileRows) return matmul_widened_panel(job, matrix, panel);
  with_codec(*matrix.quantization, [&]<class Codec>() {
    cover_panel(job, matrix, panel, [&]<int Rows, int Strips>(int row, int column, Lookahead& lookahead) {
      matmul_quantized_tile<Codec, Rows, Strips>(job, matrix, panel, row, column, lookahead);
    });
  });
}

}  // namespace graft::GRAFT_VARIANT
