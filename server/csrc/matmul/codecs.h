// Weights that are quantized alone: how their codes lie in a vector, and how a vector of them is widened.
//
// A line is one vector of bits. kLines of them, `stride` bytes apart, hold kInputs consecutive inputs of
// kLanes outputs. They widen to operands: floats, or pairs of bfloat16 that hold two inputs. Each codec has:
//   place       the bit where a code starts in its line, unless a lane is one output's codes as they come;
//   dequantize  kStep operands from `first` on, each too large by kOffset and by a factor;
//   kGain       the part of that factor which is common to all, and is taken out of the scales;
//   boost       the rest, which is taken out of the inputs when they are staged.
#pragma once

#include <array>
#include <cmath>

#include "matmul/quantization.h"

namespace graft::GRAFT_VARIANT {

// kSpan is the inputs in an operand, and a factor is as many staged inputs.
struct FloatOperands {
  using Operand = Vec;
  using Factor = float;
  static constexpr int kSpan = 1;
  static constexpr float kOffset = 0;
};

struct PairOperands {
  using Operand = Bits;
  using Factor = uint32_t;
  static constexpr int kSpan = 2;
  static constexpr float kOffset = 0;
};

template <int Width, class ZeroType>
struct IntegerCodec : FloatOperands {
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

struct Float8Codec : FloatOperands {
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

// The 16-bit entries of a line's low or high nibbles, two in a lane.
GRAFT_INLINE std::array<Bits, 2> look_up_entries(Bits line, bool of_high, const Quantization& quantization) {
  const Bits codes = (of_high ? line >> 4 : line) & 0x0f0f0f0f;
  const Bits low = look_up(quantization.low_bytes, codes), high = look_up(quantization.high_bytes, codes);
  return {zip_front(low, high), zip_back(low, high)};
}

// Two values share a lane. Unless exact, the lower is left under the upper, where it adds less than one
// unit: far less than a 16-bit model rounds away, for a ninth fewer instructions.
template <bool Exact>
struct TableCodec : FloatOperands {
  static constexpr int kBits = 4, kLines = 1, kInputs = 8, kStep = 4, kZeroBytes = 0;
  // Entries are multiples of this one's inverse, which is exact for FP4.
  static constexpr float kUnit = 32640, kGain = kUnit * 65536;

  static uint16_t entry(float value) { return std::lround(value * kUnit); }
  // Byte shuffles stay within 16 bytes, which hold four outputs.
  static constexpr int place(int output, int input) {
    return 8 * (output / 4 * 16 + input / 2 % 2 * 8 + output % 4 * 2 + input % 2) + input / 4 * 4;
  }
  static constexpr float boost(int) { return 1; }
  static GRAFT_INLINE std::array<Vec, 4> dequantize(const std::byte* lines, size_t, int first,
                                                    const Quantization& quantization) {
    const auto [front, back] = look_up_entries(read<Bits>(lines), first, quantization);
    constexpr uint32_t upper = Exact ? 0xffff0000 : 0xffffffff;
    return {to_float(front << 16), to_float(front & upper), to_float(back << 16), to_float(back & upper)};
  }
};

// For values that bfloat16 holds exactly.
template <class Codec>
struct Paired : Codec {
  using Operand = Bits;
  using Factor = uint32_t;
  static constexpr int kSpan = 2, kStep = 1;

  static GRAFT_INLINE std::array<Bits, 1> dequantize(const std::byte* lines, size_t stride, int first,
                                                     const Quantization& quantization) {
    const auto value = [&](int i) __attribute__((always_inline)) {
      const int own = i % Codec::kStep;
      return (Bits)Codec::dequantize(lines, stride, 2 * first + i - own, quantization)[own];
    };
    return {value(0) >> 16 | value(1)};
  }
};

// A code of under 8 bits that is put into the bits of 128.0 adds itself to that.
template <int Width, class ZeroType>
struct IntegerPairs : PairOperands {
  using Zero = ZeroType;
  static constexpr int kBits = Width, kLines = 1, kInputs = 32 / Width, kStep = 1, kZeroBytes = sizeof(Zero);
  static constexpr float kGain = 1, kOffset = 128;

  static constexpr int place(int output, int input) {
    return 32 * output + input % 2 * 16 + input / 2 * Width;
  }
  static constexpr float boost(int) { return 1; }
  static GRAFT_INLINE std::array<Bits, 1> dequantize(const std::byte* lines, size_t, int first,
                                                     const Quantization&) {
    return {(read<Bits>(lines) >> Width * first & ((1 << Width) - 1) * 0x00010001) | 0x43004300};
  }
};

struct TablePairs : PairOperands {
  static constexpr int kBits = 4, kLines = 1, kInputs = 8, kStep = 2, kZeroBytes = 0;
  // FP4's values are thirds, so this makes them exact.
  static constexpr float kGain = 3;

  static uint16_t entry(float value) {
    BFloat16 rounded;
    store(&rounded, splat(value * kGain), 1);
    return rounded.bits;
  }
  static constexpr int place(int output, int input) { return TableCodec<true>::place(output, input); }
  static constexpr float boost(int) { return 1; }
  static GRAFT_INLINE std::array<Bits, 2> dequantize(const std::byte* lines, size_t, int first,
                                                     const Quantization& quantization) {
    return look_up_entries(read<Bits>(lines), first, quantization);
  }
};

// Calls body.operator()<Codec>().
template <class Body>
GRAFT_INLINE void with_codec(const Quantization& quantization, Body&& body) {
  using enum QuantType;
  const QuantType code = quantization.code;
  if constexpr (kHasBf16Dot) {
    if (quantization.in_pairs) {
      if (code == int4) return body.template operator()<IntegerPairs<4, uint8_t>>();
      if (code == int8) return body.template operator()<Paired<IntegerCodec<8, uint8_t>>>();
      if (code == fp8) return body.template operator()<Paired<Float8Codec>>();
      if (code == hqq4) return body.template operator()<IntegerPairs<4, float>>();
      if (code == hqq3) return body.template operator()<Paired<IntegerCodec<3, float>>>();
      if (code == hqq2) return body.template operator()<IntegerPairs<2, float>>();
      return body.template operator()<TablePairs>();
    }
  }
  if (code == int4) return body.template operator()<IntegerCodec<4, uint8_t>>();
  if (code == int8) return body.template operator()<IntegerCodec<8, uint8_t>>();
  if (code == fp8) return body.template operator()<Float8Codec>();
  if (code == table) return body.template operator()<TableCodec<true>>();
  if (code == rough_table) return body.template operator()<TableCodec<false>>();
  if (code == hqq4) return body.template operator()<IntegerCodec<4, float>>();
  if (code == hqq3) return body.template operator()<IntegerCodec<3, float>>();
  body.template operator()<IntegerCodec<2, float>>();
}

// The zeros of kLanes outputs from `column` on, as the operands have them.
template <class Codec>
GRAFT_INLINE Vec load_zeros(const std::byte* zeros, int column) {
  const Vec stored = load(reinterpret_cast<const typename Codec::Zero*>(zeros) + column);
  return Codec::kOffset ? stored + Codec::kOffset : stored;
}

}  // namespace graft::GRAFT_VARIANT
