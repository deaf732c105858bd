// Exact products of bytes. Each lane multiplies four codes by four signed inputs, and adds them to its sum.
//
// A kind of product has:
//   kZero    what is added to a weight to make its code;
//   kFlip    the bits that turn four bytes with a zero of 128 into codes;
//   kPasses  how often a step goes over its codes;
//   start    the lane that a group of 32 inputs starts from, which takes out that zero. It is given two sums:
//            of the inputs whose place in their lane lacks the bit kSplit, and of the others;
//   add      one pass of one step;
//   total    the group's result, as 32-bit integers.
#pragma once

#include "base/simd.h"

namespace graft::GRAFT_VARIANT {

// Left to choose, GCC adds up integers in a tree, runs out of registers and spills them.
GRAFT_INLINE Bits in_register(Bits sums) {
#if defined(__aarch64__)
  asm("" : "+w"(sums));
#else
  asm("" : "+v"(sums));
#endif
  return sums;
}

template <int Zero>
struct WideSums {
  static constexpr int kZero = Zero, kPasses = 1, kSplit = 2;
  static constexpr uint32_t kFlip = (128 - Zero) * 0x01010101u;
  static uint32_t start(int front, int back) { return -Zero * (front + back); }
  static GRAFT_INLINE Bits total(Bits sums) { return sums; }
};

#if defined(__AVX512VNNI__)

template <int Zero>
struct UnsignedDot : WideSums<Zero> {
  static GRAFT_INLINE Bits add(Bits sums, Bits codes, Bits inputs) {
    return in_register((Bits)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs));
  }
};
using NibbleDot = UnsignedDot<8>;
using ByteDot = UnsignedDot<128>;

#elif defined(__aarch64__)

template <int Zero>
struct SignedDot : WideSums<Zero> {
  static GRAFT_INLINE Bits add(Bits sums, Bits codes, Bits inputs) {
    const int8x16_t a = (int8x16_t)codes, b = (int8x16_t)inputs;
#if defined(__ARM_FEATURE_DOTPROD)
    return in_register((Bits)vdotq_s32((int32x4_t)sums, a, b));
#else
    const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return in_register((Bits)vpadalq_s16((int32x4_t)sums, pairs));
#endif
  }
};
using NibbleDot = SignedDot<8>;
using ByteDot = SignedDot<0>;

#else

#if defined(__AVX512F__)
GRAFT_INLINE Bits pair_products(Bits codes, Bits inputs) {
  return (Bits)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs);
}
GRAFT_INLINE Bits short_products(Bits a, Bits b) { return (Bits)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#else
GRAFT_INLINE Bits pair_products(Bits codes, Bits inputs) {
  return (Bits)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
}
GRAFT_INLINE Bits short_products(Bits a, Bits b) { return (Bits)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#endif

// Half of a group sums to at most 16 * 8 * 127, so a lane keeps two sums of 16 bits until the group ends.
struct NibbleDot {
  static constexpr int kZero = 8, kPasses = 1, kSplit = 2;
  static uint32_t start(int front, int back) {
    return uint16_t(-kZero * front) | uint32_t(-kZero * back) << 16;
  }
  static GRAFT_INLINE Bits add(Bits sums, Bits codes, Bits inputs) {
    return in_register((Bits)((Shorts)sums + (Shorts)pair_products(codes, inputs)));
  }
  static GRAFT_INLINE Bits total(Bits sums) { return short_products(sums, splat(0x00010001u)); }
};

// Two products of bytes could saturate 16 bits, so these are products of 16 bits. Two codes read as they lie
// are 256 * odd + even, with `odd` signed. The first pass multiplies that by the even input. The second
// multiplies `odd` by its own input less 256 times the even one.
struct ByteDot : WideSums<128> {
  static constexpr int kPasses = 2, kSplit = 1;
  static constexpr uint32_t kFlip = 0x80008000;
  static uint32_t start(int even, int) { return -kZero * even; }
  static GRAFT_INLINE Bits pass_codes(Bits codes, int pass) {
    return pass ? (Bits)((Shorts)codes >> 8) : codes;
  }
  template <class Words>
  static GRAFT_INLINE std::array<Words, 2> pass_inputs(Words inputs) {
    return {inputs << 8 >> 8, (inputs >> 8) - (inputs << 8)};
  }
  static GRAFT_INLINE Bits add(Bits sums, Bits codes, Bits inputs) {
    return in_register(sums + short_products(codes, inputs));
  }
};

#endif

}  // namespace graft::GRAFT_VARIANT
