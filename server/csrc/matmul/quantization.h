// Quantized weights: how their codes lie in a vector, and how a vector of them is widened.
#pragma once

#include <array>
#include <vector>

#include "base/tile.h"

namespace graft::GRAFT_VARIANT {

// A table's four bits choose among sixteen values. HQQ's codes are integers whose zeros are floats.
// Those from q8 on are multiplied as integers, and have no codec.
enum class QuantType { int4, int8, fp8, table, rough_table, hqq4, hqq3, hqq2, q8, q4, q4k, q5k, q6k };

// A table's values are held as 16-bit multiples of its inverse, which is exact for FP4.
constexpr float kTableUnit = 32640;

// What all panels of a quantized matrix share. A weight is scale * (its code's value - zero).
struct Quantization {
  static constexpr int kIntegerGroup = 32;

  QuantType code;
  // Stored columns: `groups` runs of `group` that each share a scale and a zero.
  int groups, group;
  // The input of each stored column; empty if they come in order. Those past the last are padding.
  std::vector<int> order;
  // The low and the high bytes of the table's values, repeated across a vector.
  Bits low_bytes{}, high_bytes{};
  // Of the K kinds: whether each group starts a super-block, whose groups share their float16 scales.
  std::vector<uint8_t> starts_block;
  int blocks = 0;

  int columns() const { return groups * group; }
  bool is_integer() const { return code >= QuantType::q8; }
  bool has_blocks() const { return code >= QuantType::q4k; }
  bool has_mins() const { return code == QuantType::q4k || code == QuantType::q5k; }
  int bits() const;
  // Codes of 5 or 6 bits come a byte each.
  int source_bits() const { return bits() > 4 ? 8 : bits(); }
  // Of one zero, or none if the code has no zeros.
  int zero_bytes() const;
  size_t output_bytes() const {
    if (has_blocks()) return blocks * (1 + has_mins()) * sizeof(Float16) + groups * (2 + group * bits() / 8);
    return groups * ((is_integer() ? sizeof(Float16) : sizeof(float)) + zero_bytes() + group * bits() / 8);
  }
  // The numbers in a row of inputs once it is staged.
  int staged_width() const { return round_up(columns() + groups, kLanes); }
  bool stages_like(const Quantization& other) const {
    return code == other.code && groups == other.groups && group == other.group && order == other.order;
  }
};

// A line is one vector of bits. kLines of them, `stride` bytes apart, hold kInputs consecutive inputs of
// kLanes outputs. Each codec has:
//   place       the bit where a code starts in its line, unless a lane is one output's codes as they come;
//   dequantize  the values of kStep inputs from `first` on, each too large by a factor;
//   kGain       the part of that factor which is common to all, and is taken out of the scales;
//   boost       the rest, which is taken out of the inputs when they are staged.

template <int Width, class ZeroType>
struct IntegerCodec {
  using Zero = ZeroType;
  static constexpr int kBits = Width, kLines = 32 % Width ? Width : 1, kInputs = 32 * kLines / Width,
                       kStep = 1;
  static constexpr int kZeroBytes = sizeof(Zero);
  static constexpr float kGain = 1;

  // A code is masked where it lies, which saves a shift. One that takes the top bit would be read as
  // negative.
  static constexpr float boost(int input) {
    const int shift = Width * input % 32;
    return shift + Width < 32 ? 1u << shift : 1;
  }
  static GRAFT_INLINE std::array<Vec, 1> dequantize(const std::byte* lines, size_t stride, int first,
                                                    const Quantization&) {
    constexpr uint32_t mask = (1 << Width) - 1;
    const int shift = Width * first % 32;
    lines += Width * first / 32 * stride;
    const Bits line = read<Bits>(lines);
    if (shift + Width < 32) return {to_float(line & mask << shift)};
    if (shift + Width == 32) return {to_float(line >> shift)};
    return {to_float((line >> shift | read<Bits>(lines + stride) << (32 - shift)) & mask)};
  }
};

struct Float8Codec {
  static constexpr int kBits = 8, kLines = 1, kInputs = 4, kStep = 2, kZeroBytes = 0;
  static constexpr float kGain = 1 / kFloat8Factor;

  static constexpr int place(int output, int input) {
    return 16 * (input % 2 * kLanes + output) + 8 * (input / 2);
  }
  static constexpr float boost(int) { return 1; }
  static GRAFT_INLINE std::array<Vec, 2> dequantize(const std::byte* lines, size_t, int first,
                                                    const Quantization&) {
    const Bits line = read<Bits>(lines);
    const Shorts high_bytes = first ? (Shorts)line : (Shorts)line << 8;
    const auto [low, high] = split(high_bytes >> 1 & kFloat8InFloat16);
    return {from_float16(low), from_float16(high)};
  }
};

// Two values share a lane. Unless exact, the lower is left under the upper, where it adds less than one
// unit: far less than a 16-bit model rounds away, for a ninth fewer instructions.
template <bool Exact>
struct TableCodec {
  static constexpr int kBits = 4, kLines = 1, kInputs = 8, kStep = 4, kZeroBytes = 0;
  static constexpr float kGain = kTableUnit * 65536;

  // Byte shuffles stay within 16 bytes, which hold four outputs.
  static constexpr int place(int output, int input) {
    return 8 * (output / 4 * 16 + input / 2 % 2 * 8 + output % 4 * 2 + input % 2) + input / 4 * 4;
  }
  static constexpr float boost(int) { return 1; }
  static GRAFT_INLINE std::array<Vec, 4> dequantize(const std::byte* lines, size_t, int first,
                                                    const Quantization& quantization) {
    const Bits line = read<Bits>(lines);
    const Bits codes = (first ? line >> 4 : line) & 0x0f0f0f0f;
    const Bits low = look_up(quantization.low_bytes, codes), high = look_up(quantization.high_bytes, codes);
    const Bits front = zip_front(low, high), back = zip_back(low, high);
    constexpr uint32_t upper = Exact ? 0xffff0000 : 0xffffffff;
    return {to_float(front << 16), to_float(front & upper), to_float(back << 16), to_float(back & upper)};
  }
};

// Calls body.operator()<Codec>().
template <class Body>
GRAFT_INLINE auto with_codec(QuantType code, Body&& body) {
  if (code == QuantType::int4) return body.template operator()<IntegerCodec<4, uint8_t>>();
  if (code == QuantType::int8) return body.template operator()<IntegerCodec<8, uint8_t>>();
  if (code == QuantType::fp8) return body.template operator()<Float8Codec>();
  if (code == QuantType::table) return body.template operator()<TableCodec<true>>();
  if (code == QuantType::rough_table) return body.template operator()<TableCodec<false>>();
  if (code == QuantType::hqq4) return body.template operator()<IntegerCodec<4, float>>();
  if (code == QuantType::hqq3) return body.template operator()<IntegerCodec<3, float>>();
  return body.template operator()<IntegerCodec<2, float>>();
}

inline int Quantization::bits() const {
  if (has_blocks()) return code == QuantType::q4k ? 4 : code == QuantType::q5k ? 5 : 6;
  if (is_integer()) return code == QuantType::q8 ? 8 : 4;
  return with_codec(code, []<class Codec>() { return Codec::kBits; });
}

inline int Quantization::zero_bytes() const {
  if (is_integer()) return 0;
  return with_codec(code, []<class Codec>() { return Codec::kZeroBytes; });
}

}  // namespace graft::GRAFT_VARIANT
