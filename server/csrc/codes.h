// Quantized weights: how their codes lie in a vector, and how a vector of them is widened.
#pragma once

#include <array>
#include <vector>

#include "tile.h"

namespace graft::GRAFT_VARIANT {

// The last two have four bits that choose among sixteen values.
enum class Code { int4, int8, fp8, table, rough_table };

// A table's values are held as 16-bit multiples of its inverse, which is exact for FP4.
constexpr float kTableUnit = 32640;

// What all panels of a quantized matrix share. A weight is scale * (its code's value - zero).
struct Coding {
  Code code;
  // Stored columns: `groups` runs of `group` that each share a scale and a zero.
  int groups, group;
  // The input of each stored column; empty if they come in order. Those past the last are padding.
  std::vector<int> order;
  // The low and the high bytes of the table's values, repeated across a vector.
  Bits low_bytes{}, high_bytes{};

  int columns() const { return groups * group; }
  int bits() const { return code == Code::int8 || code == Code::fp8 ? 8 : 4; }
  bool has_zeros() const { return code == Code::int4 || code == Code::int8; }
  size_t output_bytes() const { return groups * (sizeof(float) + has_zeros() + group * bits() / 8); }
  // The numbers in a row of inputs once it is staged.
  int staged_width() const { return round_up(columns() + groups, kLanes); }
};

// One vector of bits, a line, holds kInputs consecutive inputs of kLanes outputs. Each codec has:
//   place   the bit at which a code starts in its line;
//   widen   the values of kStep inputs from `first` on, each too large by a factor;
//   kGain   the part of that factor which is common to all, and is taken out of the scales;
//   boost   the rest, which is taken out of the inputs when they are staged.

template <int Width>
struct IntegerCodec {
  static constexpr int kBits = Width, kInputs = 32 / Width, kStep = 1;
  static constexpr bool kHasZeros = true;
  static constexpr float kGain = 1;

  static constexpr int place(int output, int input) { return 32 * output + Width * input; }
  // A code is masked where it lies, which saves a shift. Only the last would be read as negative.
  static constexpr float boost(int input) { return input == kInputs - 1 ? 1 : 1u << Width * input; }
  static GRAFT_INLINE std::array<Vec, 1> widen(Bits line, int first, const Coding&) {
    constexpr uint32_t mask = (1 << Width) - 1;
    return {to_float(first == kInputs - 1 ? line >> (32 - Width) : line & mask << Width * first)};
  }
};

struct Float8Codec {
  static constexpr int kBits = 8, kInputs = 4, kStep = 2;
  static constexpr bool kHasZeros = false;
  static constexpr float kGain = 1 / kFloat8Factor;

  static constexpr int place(int output, int input) {
    return 16 * (input % 2 * kLanes + output) + 8 * (input / 2);
  }
  static constexpr float boost(int) { return 1; }
  static GRAFT_INLINE std::array<Vec, 2> widen(Bits line, int first, const Coding&) {
    const Shorts high_bytes = first ? (Shorts)line : (Shorts)line << 8;
    const auto [low, high] = split(high_bytes >> 1 & kFloat8InFloat16);
    return {from_float16(low), from_float16(high)};
  }
};

// Two values share a lane. Unless exact, the lower is left under the upper, where it adds less than one
// unit: far less than a 16-bit model rounds away, for a ninth fewer instructions.
template <bool Exact>
struct TableCodec {
  static constexpr int kBits = 4, kInputs = 8, kStep = 4;
  static constexpr bool kHasZeros = false;
  static constexpr float kGain = kTableUnit * 65536;

  // Byte shuffles stay within 16 bytes, which hold four outputs.
  static constexpr int place(int output, int input) {
    return 8 * (output / 4 * 16 + input / 2 % 2 * 8 + output % 4 * 2 + input % 2) + input / 4 * 4;
  }
  static constexpr float boost(int) { return 1; }
  static GRAFT_INLINE std::array<Vec, 4> widen(Bits line, int first, const Coding& coding) {
    const Bits codes = (first ? line >> 4 : line) & 0x0f0f0f0f;
    const Bits low = look_up(coding.low_bytes, codes), high = look_up(coding.high_bytes, codes);
    const Bits front = zip_front(low, high), back = zip_back(low, high);
    constexpr uint32_t upper = Exact ? 0xffff0000 : 0xffffffff;
    return {to_float(front << 16), to_float(front & upper), to_float(back << 16), to_float(back & upper)};
  }
};

// Calls body.operator()<Codec>().
template <class Body>
GRAFT_INLINE void with_codec(Code code, Body&& body) {
  if (code == Code::int4) return body.template operator()<IntegerCodec<4>>();
  if (code == Code::int8) return body.template operator()<IntegerCodec<8>>();
  if (code == Code::fp8) return body.template operator()<Float8Codec>();
  if (code == Code::table) return body.template operator()<TableCodec<true>>();
  body.template operator()<TableCodec<false>>();
}

}  // namespace graft::GRAFT_VARIANT
