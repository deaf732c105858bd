// The activation functions.
#pragma once

#include "base/simd.h"

namespace graft::GRAFT_VARIANT {

enum class Activation { silu, gelu, gelu_tanh, relu, relu2, sigmoid, identity };

GRAFT_INLINE Vec times_sigmoid(Vec x, Vec of) { return x / (1.0f + exp(-of)); }

// Through Abramowitz and Stegun's formula 7.1.26 for erf, which is good to 1.5e-7.
GRAFT_INLINE Vec gelu(Vec x) {
  const Vec z = (x < 0.0f ? -x : x) * 0.707106781f;
  const Vec t = 1.0f / fma(z, splat(0.3275911f), splat(1.0f));
  Vec series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = fma(series, t, splat(term));
  const Vec tail = 0.5f * series * t * exp(-z * z);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

GRAFT_INLINE Vec activated(Activation activation, Vec x) {
  if (activation == Activation::silu) return times_sigmoid(x, x);
  if (activation == Activation::gelu) return gelu(x);
  if (activation == Activation::gelu_tanh) return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
  if (activation == Activation::sigmoid) return times_sigmoid(splat(1.0f), x);
  if (activation == Activation::identity) return x;
  return x < 0.0f ? Vec{} : activation == Activation::relu2 ? x * x : x;
}

}  // namespace graft::GRAFT_VARIANT
