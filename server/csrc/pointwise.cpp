#include "pointwise.h"

#include <cmath>

namespace graft::GRAFT_VARIANT {
namespace {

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

GRAFT_INLINE Vec apply(Activation activation, Vec x) {
  if (activation == Activation::silu) return times_sigmoid(x, x);
  if (activation == Activation::gelu) return gelu(x);
  if (activation == Activation::gelu_tanh) return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
  return x < 0.0f ? Vec{} : x;
}

// The mean of term(x) over a row.
template <class Term>
GRAFT_INLINE float mean(const float* x, int width, Term term) {
  Vec sums{};
  for (int i = 0; i < width; i += kLanes) {
    sums += lane_numbers() < float(width - i) ? term(load(x + i, width - i)) : Vec{};
  }
  return sum(sums) / width;
}

}  // namespace

void activate_rows(Pool& pool, Activation activation, int rows, View x, View out) {
  const int width = out.columns;
  const bool gated = x.columns == 2 * width;
  pool.run_rows(rows, width, [&](int row) {
    const float* from = x[row];
    float* to = out[row];
    for (int i = 0; i < width; i += kLanes) {
      const Vec value = apply(activation, load(from + i, width - i));
      store(to + i, gated ? value * load(from + width + i, width - i) : value, width - i);
    }
  });
}

Op activate(View x, Activation activation, View out) {
  require(x.columns == out.columns || x.columns == 2 * out.columns, "the activation's buffers do not fit");
  return [=](Engine& engine, const Batch& batch) {
    require_room(batch, x);
    require_room(batch, out);
    activate_rows(engine.pool, activation, batch.tokens(), x, out);
  };
}

Op norm(View residual, std::optional<View> delta, float delta_scale, std::vector<float> weight,
        std::vector<float> bias, float epsilon, bool centered, int site, View out) {
  const int width = weight.size();
  if (bias.empty()) bias.resize(width);
  require(residual.columns == width && out.columns == width && int(bias.size()) == width &&
              (!delta || delta->columns == width),
          "the norm's buffers do not fit its weight");
  return [=](Engine& engine, const Batch& batch) {
    for (View view : {residual, out, delta.value_or(out)}) require_room(batch, view);
    for (const Span& span : batch.spans) {
      const auto* own = span.adapter->find(site);
      require(
          !own || (own->slices.size() == 1 && own->slices[0] && int(own->slices[0]->gain.size()) == width),
          "an adapter does not fit its norm");
    }
    engine.pool.run_rows(batch.tokens(), width, [&](int token) {
      const Adapter* adapter = batch.adapter_of(token);
      const auto* own = adapter ? adapter->find(site) : nullptr;
      const float* gain = (own ? own->slices[0]->gain : weight).data();
      const float* shift = (own ? own->slices[0]->shift : bias).data();
      float* x = residual[token];
      for (int i = 0; delta && i < width; i += kLanes) {
        const Vec added = load((*delta)[token] + i, width - i);
        store(x + i, fma(splat(delta_scale), added, load(x + i, width - i)), width - i);
      }
      const float center = centered ? mean(x, width, [](Vec v) { return v; }) : 0;
      const float variance = mean(x, width, [&](Vec v) { return (v - center) * (v - center); });
      const float factor = 1 / std::sqrt(variance + epsilon);
      for (int i = 0; i < width; i += kLanes) {
        const int left = width - i;
        const Vec normed = (load(x + i, left) - center) * factor;
        store(out[token] + i, fma(normed, load(gain + i, left), load(shift + i, left)), left);
      }
    });
  };
}

}  // namespace graft::GRAFT_VARIANT
