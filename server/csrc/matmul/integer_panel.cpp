#include "matmul/integer_panel.h"

#include "base/integer_dot.h"

namespace graft::GRAFT_VARIANT {
namespace {

constexpr int kGroup = Quantization::kIntegerGroup;

struct InputGroup {
  int8_t values[kGroup];
  float scale;
  uint32_t start;
};

template <int Width>
using DotOf = std::conditional_t<Width == 4, NibbleDot, ByteDot>;

// Sources have 128 for a byte's zero.
constexpr uint8_t kByteFlip = 128 - ByteDot::kZero;

template <int Width, int Rows, int Strips>
__attribute__((noinline)) void matmul_integer_tile(const PanelMatmul& job, const Matrix& matrix, int panel,
                                                   int row, int column, Lookahead& lookahead) {
  using Dot = DotOf<Width>;
  constexpr int Vecs = Strips * kStripVecs, Shorter = std::min(Rows, Vecs), Longer = std::max(Rows, Vecs);
  const size_t width = matrix.panel_width(panel), stride = job.x_stride * sizeof(float);
  const std::byte* inputs = reinterpret_cast<const std::byte*>(job.x) + row * stride;
  const std::byte* next = matrix.panel(panel);
  Lookahead ahead = lookahead;
  Vec totals[Rows][Vecs] = {};

  for (int group = matrix.quantization->groups; group > 0; --group, inputs += sizeof(InputGroup)) {
    const Float16* scales = reinterpret_cast<const Float16*>(next) + column;
    next += width * sizeof(Float16);
    ahead.advance<ceil_div(Strips, 2)>();
    const auto word = [&](int r, size_t at) { return splat(read<uint32_t>(inputs + r * stride + at)); };
    Bits sums[Rows][Vecs];
    for_each_sum(sums, [&](Bits& sum, int r, int) {
      sum = Dot::kZero ? word(r, offsetof(InputGroup, start)) : Bits{};
    });
    GRAFT_UNROLL
    for (int first = 0; first < kGroup; first += 32 / Width, next += 4 * width) {
      ahead.advance<Strips>();
      GRAFT_UNROLL
      for (int half = 0; half < 8 / Width; ++half) {
        const std::byte* line = next + 4 * column;
        // Makes the compiler load the line again: keeping it would push sums out of registers.
        asm("" : "+r"(line));
        const auto codes = [&](int v) {
          const Bits bytes = read<Bits>(line + v * sizeof(Bits));
          return Width == 8 ? bytes : (half ? bytes >> 4 : bytes) & 0x0f0f0f0f;
        };
        // The shorter side stays in registers.
        Bits held[Shorter];
        GRAFT_UNROLL
        for (int i = 0; i < Shorter; ++i) held[i] = Rows < Vecs ? word(i, first + 4 * half) : codes(i);
        GRAFT_UNROLL
        for (int j = 0; j < Longer; ++j) {
          const Bits other = Rows < Vecs ? codes(j) : word(j, first + 4 * half);
          GRAFT_UNROLL
          for (int i = 0; i < Shorter; ++i) {
            if constexpr (Rows < Vecs) {
              sums[i][j] = Dot::add(sums[i][j], other, held[i]);
            } else {
              sums[j][i] = Dot::add(sums[j][i], held[i], other);
            }
          }
        }
      }
    }
    // Keeps the totals in memory, for the same reason.
    asm("" : "+m"(totals));
    for_each_sum(sums, [&](Bits sum, int r, int v) __attribute__((always_inline)) {
      const Vec scale = load(scales + v * kLanes) * (Vec)word(r, offsetof(InputGroup, scale));
      totals[r][v] = fma(to_float(Dot::total(sum)), scale, totals[r][v]);
    });
  }
  lookahead = ahead;
  finish_tile(totals, job, matrix.panel_outputs(panel), row, column);
}

template <int Width>
void quantize_groups(int groups, float* row) {
  static_assert(sizeof(InputGroup) <= kGroup * sizeof(float),
                "a group must not overwrite the next one's inputs");
  for (int group = 0; group < groups; ++group) {
    const auto inputs = read<std::array<Vec, kGroup / kLanes>>(row + group * kGroup);
    Vec largest{}, broken{};
    for (Vec each : inputs) largest = max(largest, (Vec)((Bits)each & 0x7fffffff)), broken += each * 0.0f;
    const float size = std::max(max(largest), 1e-30f), inverse = 127 / size;
    InputGroup out;
    Vec front{}, back{};
    for (int v = 0; v < kGroup / kLanes; ++v) {
      // Adding 1.5 * 2^23 rounds to the nearest even integer, and leaves it in the low bits.
      const Vec shifted = inputs[v] * inverse + 12582912.0f, rounded = shifted - 12582912.0f;
      using Bytes = uint8_t __attribute__((vector_size(kLanes)));
      write(out.values + v * kLanes, __builtin_convertvector((Bits)shifted, Bytes));
      const auto is_back = (__builtin_convertvector(lane_numbers(), Ints) & 2) != 0;
      front += is_back ? Vec{} : rounded, back += is_back ? rounded : Vec{};
    }
    // An input that is not finite makes the scale NaN, so that it shows in the result.
    out.scale = size / 127 + sum(broken);
    out.start = out.scale == out.scale ? DotOf<Width>::start(sum(front), sum(back)) : 0;
    write(reinterpret_cast<InputGroup*>(row) + group, out);
  }
}

template <int Width>
void multiply(const PanelMatmul& job, const Matrix& matrix, int panel) {
  cover_panel<DotOf<Width>::kRows>(
      job, matrix, panel, [&]<int Rows, int Strips>(int row, int column, Lookahead& ahead) {
        matmul_integer_tile<Width, Rows, Strips>(job, matrix, panel, row, column, ahead);
      });
}

// From eight nibbles in order to the order of a line.
uint32_t interleave_nibbles(uint32_t word) {
  const auto spread = [](uint32_t four) {
    four = (four | four << 8) & 0x00ff00ff;
    return (four | four << 4) & 0x0f0f0f0f;
  };
  return spread(word & 0xffff) | spread(word >> 16) << 4;
}

}  // namespace

void pack_integer_panel(const Source& source, const Matrix& matrix, int panel) {
  const int groups = source.quantization->groups, lines = source.quantization->bits(),
            width = matrix.panel_width(panel);
  const int outputs = matrix.panel_outputs(panel);
  std::byte* to = matrix.panel(panel);
  for (int group = 0; group < groups; ++group, to += width * (sizeof(Float16) + 4 * lines)) {
    float scales[Matrix::kPanel] = {};
    for (int column = 0; column < outputs; ++column) {
      const size_t index = size_t(panel * Matrix::kPanel + column) * groups + group;
      scales[column] = source.scales[index];
      for (int line = 0; line < lines; ++line) {
        const uint32_t word =
            read<uint32_t>(static_cast<const uint32_t*>(source.data) + index * lines + line);
        write(to + width * sizeof(Float16) + 4 * (line * width + column),
              lines == 4 ? interleave_nibbles(word) : word ^ kByteFlip * 0x01010101u);
      }
    }
    for (int i = 0; i < width; i += kLanes) store(reinterpret_cast<Float16*>(to) + i, load(scales + i));
  }
}

void read_integer_row(const Matrix& matrix, int output, float* to) {
  const int width = matrix.panel_width(output / Matrix::kPanel), column = output % Matrix::kPanel;
  const std::byte* group = matrix.panel(output / Matrix::kPanel);
  for (int first = 0; first < matrix.inputs; first += kGroup, group += width * (sizeof(Float16) + kGroup)) {
    const float scale = load(reinterpret_cast<const Float16*>(group) + column, 1)[0];
    const auto* codes = reinterpret_cast<const uint8_t*>(group + width * sizeof(Float16)) + 4 * column;
    for (int i = 0; i < std::min(kGroup, matrix.inputs - first); ++i) {
      to[first + i] = ((codes[i / 4 * 4 * width + i % 4] ^ kByteFlip) - 128) * scale;
    }
  }
}

void quantize_row(const Quantization& quantization, float* row) {
  (quantization.code == QuantType::q4 ? quantize_groups<4> : quantize_groups<8>)(quantization.groups, row);
}

void matmul_integer_panel(const PanelMatmul& job, const Matrix& matrix, int panel) {
  (matrix.quantization->code == QuantType::q4 ? multiply<4> : multiply<8>)(job, matrix, panel);
}

}  // namespace graft::GRAFT_VARIANT
