// One vector type over AVX2, AVX-512 and NEON. Only this file and integer_dot.h know the instruction set.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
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
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

// E4M3, without infinities.
struct Float8 {
  uint8_t bits;
};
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
GRAFT_INLINE Bits splat(uint32_t pair) { return pair + Bits{}; }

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

// Left to choose, GCC writes the result over a factor, runs out of registers and spills the sums.
GRAFT_INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(__AVX2__)
  Vec own = sum;
  asm("vfmadd231ps %2, %1, %0" : "+v"(own) : "v"(a), "v"(b));
  sum = own;
#else
  sum = fma(a, b, sum);
#endif
}

// Each works on every run of 16 bytes apart: look_up takes the table's byte at each index, and a zip
// interleaves the front or the back halves of two runs. The widenings read kLanes bytes.
#if defined(__AVX512F__)
GRAFT_INLINE Bits look_up(Bits table, Bits at) {
  return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)at);
}
GRAFT_INLINE Bits zip_front(Bits a, Bits b) { return (Bits)_mm512_unpacklo_epi8((__m512i)a, (__m512i)b); }
GRAFT_INLINE Bits zip_back(Bits a, Bits b) { return (Bits)_mm512_unpackhi_epi8((__m512i)a, (__m512i)b); }
GRAFT_INLINE Halves widen_signed(const void* from) {
  return (Halves)_mm256_cvtepi8_epi16(read<__m128i>(from));
}
GRAFT_INLINE Bits widen_unsigned(const void* from) {
  return (Bits)_mm512_maskz_cvtepu8_epi32(-1, read<__m128i>(from));
}
#elif defined(__AVX2__)
GRAFT_INLINE Bits look_up(Bits table, Bits at) {
  return (Bits)_mm256_shuffle_epi8((__m256i)table, (__m256i)at);
}
GRAFT_INLINE Bits zip_front(Bits a, Bits b) { return (Bits)_mm256_unpacklo_epi8((__m256i)a, (__m256i)b); }
GRAFT_INLINE Bits zip_back(Bits a, Bits b) { return (Bits)_mm256_unpackhi_epi8((__m256i)a, (__m256i)b); }
GRAFT_INLINE Halves widen_signed(const void* from) { return (Halves)_mm_cvtepi8_epi16(_mm_loadu_si64(from)); }
GRAFT_INLINE Bits widen_unsigned(const void* from) {
  return (Bits)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
}
#else
GRAFT_INLINE Bits look_up(Bits table, Bits at) { return (Bits)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)at); }
GRAFT_INLINE Bits zip_front(Bits a, Bits b) { return (Bits)vzip1q_u8((uint8x16_t)a, (uint8x16_t)b); }
GRAFT_INLINE Bits zip_back(Bits a, Bits b) { return (Bits)vzip2q_u8((uint8x16_t)a, (uint8x16_t)b); }
GRAFT_INLINE Halves widen_signed(const void* from) {
  return (Halves)vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(from))));
}
GRAFT_INLINE Bits widen_unsigned(const void* from) { return widen(widen_signed(from) & 0xff); }
#endif

GRAFT_INLINE std::array<Halves, 2> split(Shorts both) {
#if defined(__AVX512F__)
  return {(Halves)_mm512_maskz_extracti64x4_epi64(-1, (__m512i)both, 0),
          (Halves)_mm512_maskz_extracti64x4_epi64(-1, (__m512i)both, 1)};
#elif defined(__AVX2__)
  return {(Halves)_mm256_castsi256_si128((__m256i)both), (Halves)_mm256_extracti128_si256((__m256i)both, 1)};
#else
  return {(Halves)vget_low_s16((int16x8_t)both), (Halves)vget_high_s16((int16x8_t)both)};
#endif
}

// Reads the lanes as signed.
GRAFT_INLINE Vec to_float(Bits integers) { return __builtin_convertvector((Ints)integers, Vec); }

// The same for lanes that each hold two bfloat16: sum += a.even * b.even + a.odd * b.odd.
#if defined(__AVX512BF16__)
constexpr bool kHasBf16Dot = true;
GRAFT_INLINE void add_product(Vec& sum, Bits a, Bits b) {
  sum = _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#else
constexpr bool kHasBf16Dot = false;
void add_product(Vec& sum, Bits a, Bits b);
#endif

constexpr int kCacheLine = 64;
// Into the second level of the cache. Any address will do.
GRAFT_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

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
GRAFT_INLINE Vec load(const uint8_t* from) { return to_float(widen_unsigned(from)); }

// A Float8's bits, put in these places, make a Float16 that is smaller by this factor.
constexpr int16_t kFloat8InFloat16 = int16_t(0xbf80);
constexpr float kFloat8Factor = 256;
GRAFT_INLINE Vec load(const Float8* from) {
  return from_float16(widen_signed(from) << 7 & uint16_t(kFloat8InFloat16)) * kFloat8Factor;
}

GRAFT_INLINE void store(float* to, Vec v) { write(to, v); }
GRAFT_INLINE void store(Float16* to, Vec v) { write(to, to_float16(v)); }
GRAFT_INLINE void store(BFloat16* to, Vec v) {
#if defined(__AVX512BF16__)
  write(to, _mm512_cvtneps_pbh(v));
#else
  const Bits bits = (Bits)v;
  const Bits nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  write(to, __builtin_convertvector(v == v ? nearest_even : Bits{} + 0x7fc0, Halves));
#endif
}
// Rounds to the nearest even, and saturates.
GRAFT_INLINE void store(Float8* to, Vec v) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  const Vec size = (Vec)((Bits)v & 0x7fffffff);
  const Bits bits = (Bits)(size < 448.0f ? size : splat(448.0f));
  const Bits normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  // Beside 2^14, a float's last place is worth 2^-9: the step between subnormals.
  const Bits subnormal = (Bits)(size + 16384.0f) & 15;
  write(to, __builtin_convertvector((size < 0.015625f ? subnormal : normal) | ((Bits)v >> 24 & 0x80), Bytes));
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

template <size_t Bytes>
struct VectorOf {
  typedef float Type __attribute__((vector_size(Bytes)));
};

// Folds a vector in halves.
template <class V, class Combine>
GRAFT_INLINE float reduce(V v, Combine combine) {
  if constexpr (sizeof(V) == 2 * sizeof(float)) {
    return combine(v[0], v[1]);
  } else {
    using Half = typename VectorOf<sizeof(V) / 2>::Type;
    const auto* bytes = reinterpret_cast<const std::byte*>(&v);
    return reduce(combine(read<Half>(bytes), read<Half>(bytes + sizeof(Half))), combine);
  }
}

GRAFT_INLINE float sum(Vec v) {
  return reduce(v, [](auto a, auto b) { return a + b; });
}
GRAFT_INLINE float max(Vec v) {
  return reduce(v, [](auto a, auto b) { return a > b ? a : b; });
}

// Exactly 0 below -87 and exactly 1 at 0, which masking relies on. NaN stays NaN.
GRAFT_INLINE Vec exp(Vec x) {
  const Vec bounded = x > 88.0f ? splat(88.0f) : x;
  // Adding 1.5 * 2^23 leaves the nearest integer n in the low bits; then e^x = 2^n * e^r.
  const Vec shifted = fma(bounded, splat(1.44269504f), splat(12582912.0f));
  const Vec n = shifted - 12582912.0f;
  const Vec r = fma(n, splat(-1.42860682e-6f), fma(n, splat(-0.693145752f), bounded));
  // Taylor's terms two at a time, which halves the chain of operations that wait for each other.
  const auto terms = [&](float even, float odd) { return fma(r, splat(odd), splat(even)); };
  const Vec square = r * r;
  Vec series = fma(square, terms(1.0f / 720, 1.0f / 5040), terms(1.0f / 24, 1.0f / 120));
  series = fma(square, fma(square, series, terms(0.5f, 1.0f / 6)), r) + 1.0f;
  return x < -87.0f ? Vec{} : series * (Vec)(((Bits)shifted + 127) << 23);
}

}  // namespace graft::GRAFT_VARIANT
