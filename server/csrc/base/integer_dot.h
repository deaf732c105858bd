// Exact products of bytes. Each lane multiplies four codes by four signed inputs, and adds them to its sum.
//
// A kind of product has:
//   kZero   what is added to a weight to make its code;
//   start   the lane that a group of 32 inputs starts from, which takes out that zero. It is given the sums
//   of
//           the inputs that come first or second in their lane, and of those that come third or fourth;
//   add     one step;
//   total   the group's result, as 32-bit integers.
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
  static constexpr int kZero = Zero;
  static uint32_t start(int front, int back) { return -Zero * (front + back); }
  static GRAFT_INLINE Bits total(Bits sums) { return sums; }
};

#if defined(__AVX512VNNI__)

template <int Zero>
struct UnsignedDot : WideSums<Zero> {
  static constexpr int kRows = 6;
  static GRAFT_INLINE Bits add(Bits sums, Bits codes, Bits inputs) {
    return in_register((Bits)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs));
  }
};
using NibbleDot = UnsignedDot<8>;
using ByteDot = UnsignedDot<128>;

#elif defined(__aarch64__)

template <int Zero>
struct SignedDot : WideSums<Zero> {
  static constexpr int kRows = 6;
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
GRAFT_INLINE Bits add_halves(Bits pairs) {
  return (Bits)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
}
GRAFT_INLINE Bits magnitudes(Bits bytes) { return (Bits)_mm512_abs_epi8((__m512i)bytes); }
GRAFT_INLINE Bits with_signs(Bits bytes, Bits of) {
  return (Bits)_mm512_mask_sub_epi8((__m512i)bytes, _mm512_movepi8_mask((__m512i)of), __m512i{},
                                    (__m512i)bytes);
}
#else
GRAFT_INLINE Bits pair_products(Bits codes, Bits inputs) {
  return (Bits)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
}
GRAFT_INLINE Bits add_halves(Bits pairs) {
  return (Bits)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
}
GRAFT_INLINE Bits magnitudes(Bits bytes) { return (Bits)_mm256_abs_epi8((__m256i)bytes); }
GRAFT_INLINE Bits with_signs(Bits bytes, Bits of) {
  return (Bits)_mm256_sign_epi8((__m256i)bytes, (__m256i)of);
}
#endif

// Half of a group sums to at most 16 * 8 * 127, so a lane keeps two sums of 16 bits until the group ends.
struct NibbleDot {
  static constexpr int kZero = 8, kRows = 6;
  static uint32_t start(int front, int back) {
    return uint16_t(-kZero * front) | uint32_t(-kZero * back) << 16;
  }
  static GRAFT_INLINE Bits add(Bits sums, Bits codes, Bits inputs) {
    return in_register((Bits)((Shorts)sums + (Shorts)pair_products(codes, inputs)));
  }
  static GRAFT_INLINE Bits total(Bits sums) { return add_halves(sums); }
};

// Two products with unsigned codes could saturate 16 bits. So codes are signed, and hand their signs over.
struct ByteDot : WideSums<0> {
  static constexpr int kRows = kLanes == 8 ? 4 : 6;
  static GRAFT_INLINE Bits add(Bits sums, Bits codes, Bits inputs) {
    return in_register(sums + add_halves(pair_products(magnitudes(codes), with_signs(inputs, codes))));
  }
};

#endif

}  // namespace graft::GRAFT_VARIANT
