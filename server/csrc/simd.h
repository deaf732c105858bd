// One vector type over AVX2, AVX-512 and NEON. Only this file knows the instruction set.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__aarch64__)
#include <arm_neon.h>
#else
#include <immintrin.h>
#endif

#define GRAFT_INLINE inline __attribute__((always_inline))
#define GRAFT_UNROLL _Pragma("GCC unroll 16")

namespace graft::GRAFT_VARIANT {

// kAccumulators: how many registers a tile may fill with sums before it widens no further.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kAccumulators = 8;
#else
constexpr int kLanes = 4, kAccumulators = 24;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class To>
GRAFT_INLINE To read(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class From>
GRAFT_INLINE void write(void* to, From value) {
  std::memcpy(to, &value, sizeof value);
}

GRAFT_INLINE Vec splat(float x) { return x - Vec{}; }

#if defined(__AVX512F__)
GRAFT_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
GRAFT_INLINE Bits widen(Halves h) { return (Bits)_mm512_maskz_cvtepu16_epi32(-1, (__m256i)h); }
GRAFT_INLINE Vec from_float16(Halves h) { return _mm512_maskz_cvtph_ps(-1, (__m256i)h); }
GRAFT_INLINE Halves to_float16(Vec v) { return (Halves)_mm512_maskz_cvtps_ph(-1, v, 0); }
#elif defined(__AVX2__)
GRAFT_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
GRAFT_INLINE Bits widen(Halves h) { return (Bits)_mm256_cvtepu16_epi32((__m128i)h); }
GRAFT_INLINE Vec from_float16(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
GRAFT_INLINE Halves to_float16(Vec v) { return (Halves)_mm256_cvtps_ph(v, 0); }
#else
GRAFT_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
GRAFT_INLINE Bits widen(Halves h) { return (Bits)vmovl_u16((uint16x4_t)h); }
GRAFT_INLINE Vec from_float16(Halves h) { return vcvt_f32_f16((float16x4_t)h); }
GRAFT_INLINE Halves to_float16(Vec v) { return (Halves)vcvt_f16_f32(v); }
#endif

#if defined(__AVX512BF16__)
constexpr bool kHasPairProduct = true;
// sums + a.even * b.even + a.odd * b.odd, for lanes that each hold two bfloat16.
GRAFT_INLINE Vec pair_product(Bits a, Bits b, Vec sums) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}
#else
constexpr bool kHasPairProduct = false;
Vec pair_product(Bits a, Bits b, Vec sums);
#endif

GRAFT_INLINE void spin_pause() {
#if defined(__aarch64__)
  asm volatile("isb");
#else
  _mm_pause();
#endif
}

GRAFT_INLINE Vec load(const float* from) { return read<Vec>(from); }
GRAFT_INLINE Vec load(const Float16* from) { return from_float16(read<Halves>(from)); }
GRAFT_INLINE Vec load(const BFloat16* from) { return (Vec)(widen(read<Halves>(from)) << 16); }

GRAFT_INLINE void store(float* to, Vec v) { write(to, v); }
GRAFT_INLINE void store(Float16* to, Vec v) { write(to, to_float16(v)); }
GRAFT_INLINE void store(BFloat16* to, Vec v) {
  const Bits bits = (Bits)v;
  const Bits nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  write(to, __builtin_convertvector(v == v ? nearest_even : Bits{} + 0x7fc0, Halves));
}

// The ends of rows go through the same vector code as the rest. `count` may exceed kLanes.
template <class T>
GRAFT_INLINE Vec load(const T* from, int count) {
  if (count >= kLanes) return load(from);
  T lanes[kLanes] = {};
  std::copy_n(from, std::max(count, 0), lanes);
  return load(lanes);
}

template <class T>
GRAFT_INLINE void store(T* to, Vec v, int count) {
  if (count >= kLanes) return store(to, v);
  T lanes[kLanes];
  store(lanes, v);
  std::copy_n(lanes, std::max(count, 0), to);
}

GRAFT_INLINE Vec lane_numbers() {
  constexpr float numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(numbers);
}

GRAFT_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }

template <class Combine>
GRAFT_INLINE float reduce(Vec v, Combine combine) {
  float lanes[kLanes];
  store(lanes, v);
  GRAFT_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    GRAFT_UNROLL
    for (int i = 0; i < half; ++i) lanes[i] = combine(lanes[i], lanes[i + half]);
  }
  return lanes[0];
}

GRAFT_INLINE float sum(Vec v) {
  return reduce(v, [](float a, float b) { return a + b; });
}
GRAFT_INLINE float max(Vec v) {
  return reduce(v, [](float a, float b) { return a > b ? a : b; });
}

// Exactly 0 below -87 and exactly 1 at 0, which masking relies on. NaN stays NaN.
GRAFT_INLINE Vec exp(Vec x) {
  const Vec bounded = x > 88.0f ? splat(88.0f) : x;
  // Adding 1.5 * 2^23 leaves the nearest integer n in the low bits; then e^x = 2^n * e^r.
  const Vec shifted = fma(bounded, splat(1.44269504f), splat(12582912.0f));
  const Vec n = shifted - 12582912.0f;
  const Vec r = fma(n, splat(-1.42860682e-6f), fma(n, splat(-0.693145752f), bounded));
  Vec series = splat(1.0f / 5040);
  GRAFT_UNROLL
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(term));
  }
  return x < -87.0f ? Vec{} : series * (Vec)(((Bits)shifted + 127) << 23);
}

}  // namespace graft::GRAFT_VARIANT
