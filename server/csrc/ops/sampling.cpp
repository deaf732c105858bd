#include "ops/sampling.h"

#include <cmath>
#include <functional>
#include <vector>

#include "base/simd.h"

namespace graft::GRAFT_VARIANT {
namespace {

// Sums are float within a chunk and double across chunks, which keeps a long tail's mass.
constexpr size_t kChunk = 512;

GRAFT_INLINE Vec load_logits(std::span<const float> logits, size_t first) {
  const int left = logits.size() - first;
  if (left >= kLanes) return load(&logits[first]);
  return lane_numbers() < float(left) ? load(&logits[first], left) : splat(-INFINITY);
}

float highest_of(std::span<const float> logits) {
  Vec highest = splat(-INFINITY);
  for (size_t i = 0; i < logits.size(); i += kLanes) highest = max(load_logits(logits, i), highest);
  return max(highest);
}

std::span<const float> chunk_at(std::span<const float> logits, size_t first) {
  return logits.subspan(first, std::min(kChunk, logits.size() - first));
}

float chunk_mass(std::span<const float> chunk, float highest) {
  Vec mass{};
  for (size_t i = 0; i < chunk.size(); i += kLanes) mass += exp(load_logits(chunk, i) - highest);
  return sum(mass);
}

double mass_of(std::span<const float> logits, float highest) {
  double mass = 0;
  for (size_t first = 0; first < logits.size(); first += kChunk)
    mass += chunk_mass(chunk_at(logits, first), highest);
  return mass;
}

void drop_below(std::span<float> logits, float floor) {
  for (float& logit : logits) logit = logit < floor ? -INFINITY : logit;
}

float kth_highest(std::span<const float> logits, int k) {
  std::vector<float> best(k);
  std::partial_sort_copy(logits.begin(), logits.end(), best.begin(), best.end(), std::greater());
  return best.back();
}

// The lowest logit of the fewest likeliest tokens that hold `top_p` of the mass. The highest is 0.
float nucleus_floor(std::span<const float> logits, float top_p) {
  const double mass = mass_of(logits, 0);
  // All tokens below this together hold less than 1 - top_p, so only the others need ordering.
  const float negligible = std::log((1.0 - top_p) * mass / logits.size());
  std::vector<float> candidates;
  for (float logit : logits) {
    if (logit >= negligible) candidates.push_back(logit);
  }
  double missing = top_p * mass;
  auto begin = candidates.begin(), end = candidates.end();
  while (end - begin > 1) {
    const auto middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, std::greater());
    const double upper = mass_of({&*begin, size_t(middle - begin)}, 0);
    if (upper >= missing) {
      end = middle;
    } else {
      missing -= upper;
      begin = middle;
    }
  }
  return begin == end ? 0 : *begin;
}

// Keeps the tokens whose surprise is nearest the entropy, until they hold `typical_p` of the mass. The
// highest logit is 0. Surprise differs from the entropy as a logit does from the mean one.
void keep_typical(std::span<float> logits, float typical_p) {
  std::vector<float> weights(logits.size() + kLanes);
  for (size_t i = 0; i < logits.size(); i += kLanes) store(&weights[i], exp(load_logits(logits, i)));
  double mass = 0, weighted = 0;
  float lowest = 0;
  for (size_t i = 0; i < logits.size(); ++i) {
    if (!std::isfinite(logits[i])) continue;
    mass += weights[i], weighted += double(weights[i]) * logits[i], lowest = std::min(lowest, logits[i]);
  }
  const float mean = weighted / mass;
  const auto distance = [&](size_t i) { return std::abs(logits[i] - mean); };

  // A histogram finds the range of distances in which the mass is reached, so only that needs ordering.
  constexpr int kBins = 1024;
  const float bins_per_unit = (kBins - 1) / std::clamp(-lowest, 1.0f, 64.0f);
  const auto bin_of = [&](size_t i) { return int(std::min(distance(i) * bins_per_unit, kBins - 1.0f)); };
  double bins[kBins] = {}, missing = typical_p * mass;
  for (size_t i = 0; i < logits.size(); ++i) bins[bin_of(i)] += weights[i];
  int last_bin = 0;
  while (last_bin < kBins - 1 && bins[last_bin] < missing) missing -= bins[last_bin++];
  std::vector<std::pair<float, float>> candidates;
  for (size_t i = 0; i < logits.size(); ++i) {
    if (bin_of(i) == last_bin) candidates.emplace_back(distance(i), weights[i]);
  }
  std::sort(candidates.begin(), candidates.end());
  float farthest = INFINITY;
  for (const auto& [own, weight] : candidates) {
    farthest = own;
    if ((missing -= weight) <= 0) break;
  }
  for (size_t i = 0; i < logits.size(); ++i) logits[i] = distance(i) > farthest ? -INFINITY : logits[i];
}

int token_at(std::span<const float> logits, float highest, double mass) {
  // Rounding can leave some mass over; the last possible token then takes it.
  size_t chunk = 0;
  for (size_t first = 0; first < logits.size(); first += kChunk) {
    const float own = chunk_mass(chunk_at(logits, first), highest);
    if (own > 0) chunk = first;
    if (own > mass) break;
    mass -= own;
    if (first + kChunk >= logits.size()) mass = INFINITY;
  }
  int token = 0;
  for (size_t i = chunk; i < std::min(logits.size(), chunk + kChunk) && mass >= 0; ++i) {
    const float own = exp(splat(logits[i] - highest))[0];
    if (own > 0) token = i;
    mass -= own;
  }
  return token;
}

}  // namespace

void filter_logits(std::span<float> logits, float temperature, int top_k, float top_p, float min_p,
                   float typical_p) {
  const float highest = highest_of(logits);
  // NaN cannot be ordered; sample() reports it.
  if (!std::isfinite(mass_of(logits, highest))) return;
  // Shifted first, so that a tiny temperature cannot overflow.
  for (float& logit : logits) logit = (logit - highest) / (temperature > 0 ? temperature : 1);
  if (top_k > 0 && size_t(top_k) < logits.size()) drop_below(logits, kth_highest(logits, top_k));
  if (top_p > 0 && top_p < 1) drop_below(logits, nucleus_floor(logits, top_p));
  if (min_p > 0) drop_below(logits, std::log(min_p));
  if (typical_p > 0 && typical_p < 1) keep_typical(logits, typical_p);
}

Sample sample(std::span<const float> logits, double quantile) {
  const float highest = highest_of(logits);
  const double mass = mass_of(logits, highest);
  if (!std::isfinite(mass)) return {0, NAN};
  const int token = quantile < 0 ? std::find(logits.begin(), logits.end(), highest) - logits.begin()
                                 : token_at(logits, highest, quantile * mass);
  return {token, highest + std::log(mass)};
}

}  // namespace graft::GRAFT_VARIANT
