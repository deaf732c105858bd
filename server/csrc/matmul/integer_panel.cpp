#include "matmul/integer_panel.h"

#include "base/integer_dot.h"

namespace graft::GRAFT_VARIANT {
namespace {

constexpr int kGroup = Quantization::kIntegerGroup;

template <int Width, bool HasBlocks>
struct Format {
  static constexpr int kWidth = Width, kZero = 1 << (Width - 1);
  static constexpr bool kHasBlocks = HasBlocks, kHasMins = HasBlocks && Width < 6;
  // The parts of a group that have scales of their own.
  static constexpr int kParts = Width == 6 ? 2 : 1;
  // A step takes four inputs. The bits above a code's nibble come in lines of their own.
  static constexpr int kSteps = kGroup / 4, kHighBits = Width == 8 ? 0 : Width - 4;
  static constexpr int kLowLines = Width - kHighBits, kStepsInLine = kSteps / kLowLines;

  // A part of 5 or 6 bits still fits NibbleDot's sums of 16 bits: 16 * 16 * 127, or 8 * 32 * 127.
  using Dot = std::conditional_t<Width == 8, ByteDot, NibbleDot>;
  static uint32_t start(int front, int back) { return Dot::start(front << kHighBits, back << kHighBits); }

  // A step's codes, of one output or of kLanes, from their places in the step's two lines.
  template <class Word>
  static GRAFT_INLINE Word codes(int step, const std::byte* low_line, const std::byte* high_line) {
    const Word bytes = read<Word>(low_line);
    if constexpr (Width == 8) return bytes;
    const Word low = (step % 2 ? bytes >> 4 : bytes) & 0x0f0f0f0f;
    if constexpr (!kHighBits) return low;
    const int shift = step * kHighBits % 8;
    constexpr uint32_t mask = ((1 << kHighBits) - 1) * 0x10101010u;
    return low | (read<Word>(high_line) << std::max(4 - shift, 0) >> std::max(shift - 4, 0) & mask);
  }

  struct Inputs {
    int8_t values[Dot::kPasses * kGroup];
    float scale;
    // Where each part's sums start. With minimums, the sum of the rounded inputs follows, as a float.
    uint32_t words[kParts + kHasMins];
  };
};

// Calls body.operator()<Format>().
template <class Body>
GRAFT_INLINE void with_format(QuantType code, Body&& body) {
  if (code == QuantType::q8) return body.template operator()<Format<8, false>>();
  if (code == QuantType::q4) return body.template operator()<Format<4, false>>();
  if (code == QuantType::q4k) return body.template operator()<Format<4, true>>();
  if (code == QuantType::q5k) return body.template operator()<Format<5, true>>();
  body.template operator()<Format<6, true>>();
}

// Walks through a panel's groups.
template <class F>
struct GroupCursor {
  std::byte* next;
  size_t width;
  const uint8_t* starts_block;
  Float16* scales = nullptr;
  uint8_t* multipliers = nullptr;
  std::byte* lines = nullptr;

  GroupCursor(const Matrix& matrix, int panel)
      : next(matrix.panel(panel)),
        width(matrix.panel_width(panel)),
        starts_block(matrix.quantization->starts_block.data()) {}

  // Returns whether the group has new scales.
  GRAFT_INLINE bool advance() {
    const bool starts = !F::kHasBlocks || *starts_block++;
    if (starts)
      scales = reinterpret_cast<Float16*>(next), next += (1 + F::kHasMins) * width * sizeof(Float16);
    multipliers = reinterpret_cast<uint8_t*>(next);
    lines = next + 2 * F::kHasBlocks * width;
    next = lines + 4 * F::kWidth * width;
    return starts;
  }
  GRAFT_INLINE std::byte* line(int index, int column) const { return lines + 4 * (index * width + column); }

  // These two are of kLanes outputs from `column` on. Only q6k's multipliers have signs.
  GRAFT_INLINE Vec scale(int part, size_t column) const {
    if constexpr (!F::kHasBlocks) return load(scales + column);
    const Vec multiplier = to_float(widen_unsigned(multipliers + part * width + column));
    return load(scales + column) * (F::kHasMins ? multiplier : multiplier - 128.0f);
  }
  GRAFT_INLINE Vec min(size_t column) const {
    return load(scales + width + column) * to_float(widen_unsigned(multipliers + width + column));
  }
};

// The shorter side stays in registers.
template <class Dot, int Rows, int Vecs, class Codes, class Inputs>
GRAFT_INLINE void add_step(Bits (&sums)[Rows][Vecs], Codes codes, Inputs inputs) {
  constexpr int Shorter = std::min(Rows, Vecs), Longer = std::max(Rows, Vecs);
  Bits held[Shorter];
  GRAFT_UNROLL
  for (int i = 0; i < Shorter; ++i) held[i] = Rows < Vecs ? inputs(i) : codes(i);
  GRAFT_UNROLL
  for (int j = 0; j < Longer; ++j) {
    const Bits other = Rows < Vecs ? codes(j) : inputs(j);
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

template <class F, int Rows, int Strips>
__attribute__((noinline)) void matmul_integer_tile(const PanelMatmul& job, const Matrix& matrix, int panel,
                                                   int row, int column, Lookahead& lookahead) {
  using Dot = typename F::Dot;
  using Inputs = typename F::Inputs;
  constexpr int Vecs = Strips * kStripVecs, kPartSteps = F::kSteps / F::kParts;
  const size_t stride = job.x_stride * sizeof(float);
  const std::byte* inputs = reinterpret_cast<const std::byte*>(job.x) + row * stride;
  GroupCursor<F> at(matrix, panel);
  Lookahead ahead = lookahead;
  Vec totals[Rows][Vecs] = {};

  for (int group = matrix.quantization->groups; group > 0; --group, inputs += sizeof(Inputs)) {
    if (at.advance() && F::kHasBlocks) ahead.advance<Strips>();
    ahead.advance<ceil_div(Strips, 2)>();
    const auto word = [&](int r, size_t at) { return splat(read<uint32_t>(inputs + r * stride + at)); };
    const std::byte* low = at.line(0, column);
    GRAFT_UNROLL
    for (int part = 0; part < F::kParts; ++part) {
      Bits sums[Rows][Vecs];
      for_each_sum(sums, [&](Bits& sum, int r, int) {
        sum = Dot::kZero ? word(r, offsetof(Inputs, words) + 4 * part) : Bits{};
      });
      const std::byte* high = at.line(F::kLowLines + part, column);
      if constexpr (F::kHighBits) ahead.advance<Strips>();
      GRAFT_UNROLL
      for (int step = part * kPartSteps; step < (part + 1) * kPartSteps; ++step) {
        if (step % F::kStepsInLine == 0) ahead.advance<Strips>();
        GRAFT_UNROLL
        for (int pass = 0; pass < Dot::kPasses; ++pass) {
          // Makes the compiler load the line again: keeping it would push sums out of registers.
          asm("" : "+r"(low));
          if constexpr (F::kHighBits) asm("" : "+r"(high));
          const auto codes = [&](int v) __attribute__((always_inline)) {
            const Bits bytes = F::template codes<Bits>(step, low + v * sizeof(Bits), high + v * sizeof(Bits));
            if constexpr (Dot::kPasses > 1) return Dot::pass_codes(bytes, pass);
            return bytes;
          };
          add_step<Dot>(sums, codes, [&](int r) { return word(r, pass * kGroup + 4 * step); });
        }
        if ((step + 1) % F::kStepsInLine == 0) low += 4 * at.width;
      }
      // Keeps the totals in memory, for the same reason.
      asm("" : "+m"(totals));
      GRAFT_UNROLL
      for (int v = 0; v < Vecs; ++v) {
        const size_t first = size_t(column) + v * kLanes;
        const Vec scale = at.scale(part, first);
        // The weight of the code that the sums take for zero.
        const Vec offset = F::kHasMins ? fma(scale, splat(float(F::kZero)), -at.min(first)) : Vec{};
        GRAFT_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Vec total = fma(to_float(Dot::total(sums[r][v])),
                                scale * (Vec)word(r, offsetof(Inputs, scale)), totals[r][v]);
          totals[r][v] = F::kHasMins ? fma(offset, (Vec)word(r, offsetof(Inputs, words) + 4), total) : total;
        }
      }
    }
  }
  lookahead = ahead;
  finish_tile(totals, job, matrix.panel_outputs(panel), row, column);
}

template <class F>
void quantize_groups(int groups, float* row) {
  using Inputs = typename F::Inputs;
  static_assert(sizeof(Inputs) <= kGroup * sizeof(float), "a group must not overwrite the next one's inputs");
  for (int group = 0; group < groups; ++group) {
    const auto inputs = read<std::array<Vec, kGroup / kLanes>>(row + group * kGroup);
    Vec largest{}, broken{};
    for (Vec each : inputs) largest = max(largest, (Vec)((Bits)each & 0x7fffffff)), broken += each * 0.0f;
    const float size = std::max(max(largest), 1e-30f), inverse = 127 / size;
    Inputs out;
    Vec front[F::kParts] = {}, back[F::kParts] = {};
    for (int v = 0; v < kGroup / kLanes; ++v) {
      // Adding 1.5 * 2^23 rounds to the nearest even integer, and leaves it in the low bits.
      const Vec shifted = inputs[v] * inverse + 12582912.0f, rounded = shifted - 12582912.0f;
      using Bytes = uint8_t __attribute__((vector_size(kLanes)));
      write(out.values + v * kLanes, __builtin_convertvector((Bits)shifted, Bytes));
      const auto is_back = (__builtin_convertvector(lane_numbers(), Ints) & F::Dot::kSplit) != 0;
      const int part = v * kLanes * F::kParts / kGroup;
      front[part] += is_back ? Vec{} : rounded, back[part] += is_back ? rounded : Vec{};
    }
    if constexpr (F::Dot::kPasses > 1) {
      using Words = int16_t __attribute__((vector_size(kGroup)));
      write(out.values, F::Dot::pass_inputs(read<Words>(out.values)));
    }
    // An input that is not finite makes the scale NaN, so that it shows in the result.
    out.scale = size / 127 + sum(broken);
    for (int part = 0; part < F::kParts; ++part) {
      out.words[part] = out.scale == out.scale ? F::start(sum(front[part]), sum(back[part])) : 0;
    }
    if constexpr (F::kHasMins) write(out.words + 1, sum(front[0] + back[0]) * out.scale);
    write(reinterpret_cast<Inputs*>(row) + group, out);
  }
}

// From eight nibbles in order to the order of a line.
uint32_t interleave_nibbles(uint32_t word) {
  const auto spread = [](uint32_t four) {
    four = (four | four << 8) & 0x00ff00ff;
    return (four | four << 4) & 0x0f0f0f0f;
  };
  return spread(word & 0xffff) | spread(word >> 16) << 4;
}

// One output's codes of one group.
template <class F>
void pack_codes(const std::byte* from, const GroupCursor<F>& at, int column) {
  const auto word = [&](int index) { return read<uint32_t>(from + 4 * index); };
  for (int line = 0; line < F::kLowLines; ++line) {
    write(at.line(line, column),
          F::kWidth == 8   ? word(line) ^ ByteDot::kFlip
          : F::kWidth == 4 ? interleave_nibbles(word(line))
                           : (word(2 * line) & 0x0f0f0f0f) | (word(2 * line + 1) & 0x0f0f0f0f) << 4);
  }
  if constexpr (F::kHighBits) {
    uint32_t high[F::kHighBits] = {};
    for (int step = 0, bit = 0; step < F::kSteps; ++step, bit += F::kHighBits) {
      high[bit / 8] |= (word(step) >> 4 & 0x0f0f0f0f) << bit % 8;
    }
    for (int line = 0; line < F::kHighBits; ++line) write(at.line(F::kLowLines + line, column), high[line]);
  }
}

template <class F>
void pack_groups(const Source& source, const Matrix& matrix, int panel) {
  const int groups = source.quantization->groups, outputs = matrix.panel_outputs(panel);
  const int group_bytes = kGroup * source.quantization->source_bits() / 8;
  GroupCursor<F> at(matrix, panel);
  for (int group = 0; group < groups; ++group) {
    const bool has_scales = at.advance();
    float scales[Matrix::kPanel] = {}, mins[Matrix::kPanel] = {};
    for (int column = 0; column < outputs; ++column) {
      const size_t index = size_t(panel * Matrix::kPanel + column) * groups + group;
      scales[column] = source.scales[index];
      if constexpr (F::kHasMins) mins[column] = source.mins[index];
      for (int i = 0; i < 2 * F::kHasBlocks; ++i) {
        at.multipliers[i * at.width + column] = source.multipliers[2 * index + i] + (F::kHasMins ? 0 : 128);
      }
      pack_codes(static_cast<const std::byte*>(source.data) + index * group_bytes, at, column);
    }
    for (size_t i = 0; has_scales && i < at.width; i += kLanes) {
      store(at.scales + i, load(scales + i));
      if constexpr (F::kHasMins) store(at.scales + at.width + i, load(mins + i));
    }
  }
}

template <class F>
void read_groups(const Matrix& matrix, int output, float* to) {
  const int column = output % Matrix::kPanel, lane = column % kLanes;
  GroupCursor<F> at(matrix, output / Matrix::kPanel);
  for (int first = 0; first < matrix.inputs; first += kGroup) {
    at.advance();
    const float scales[] = {at.scale(0, column - lane)[lane], at.scale(F::kParts - 1, column - lane)[lane]};
    const float min = F::kHasMins ? at.min(column - lane)[lane] : 0;
    for (int i = 0; i < std::min(kGroup, matrix.inputs - first); ++i) {
      const int step = i / 4, part = i * F::kParts / kGroup;
      const uint32_t four = F::template codes<uint32_t>(step, at.line(step / F::kStepsInLine, column),
                                                        at.line(F::kLowLines + part, column));
      const uint8_t code = (F::kWidth == 8 ? four ^ ByteDot::kFlip : four) >> 8 * (i % 4);
      const int value = code - (F::kHasMins ? 0 : F::kZero);
      to[first + i] = value * scales[part] - min;
    }
  }
}

}  // namespace

void find_blocks(Quantization& quantization, const float* scales, const float* mins, size_t outputs) {
  const int groups = quantization.groups;
  std::vector<uint8_t> starts(groups);
  starts[0] = true;
  for (const float* row : {scales, mins}) {
    for (size_t output = 0; row && output < outputs; ++output, row += groups) {
      for (int group = 1; group < groups; ++group) starts[group] |= row[group] != row[group - 1];
    }
  }
  quantization.blocks = std::count(starts.begin(), starts.end(), 1);
  quantization.starts_block = std::move(starts);
}

void pack_integer_panel(const Source& source, const Matrix& matrix, int panel) {
  with_format(matrix.quantization->code, [&]<class F>() { pack_groups<F>(source, matrix, panel); });
}

void read_integer_row(const Matrix& matrix, int output, float* to) {
  with_format(matrix.quantization->code, [&]<class F>() { read_groups<F>(matrix, output, to); });
}

void quantize_row(const Quantization& quantization, float* row) {
  with_format(quantization.code, [&]<class F>() { quantize_groups<F>(quantization.groups, row); });
}

void matmul_integer_panel(const PanelMatmul& job, const Matrix& matrix, int panel) {
  with_format(matrix.quantization->code, [&]<class F>() {
    cover_panel(job, matrix, panel, [&]<int Rows, int Strips>(int row, int column, Lookahead& ahead) {
      matmul_integer_tile<F, Rows, Strips>(job, matrix, panel, row, column, ahead);
    });
  });
}

}  // namespace graft::GRAFT_VARIANT
