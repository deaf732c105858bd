// From one row of logits to a token.
#pragma once

#include <span>

namespace graft::GRAFT_VARIANT {

// Divides by the temperature, then sets to -inf what top-k, top-p, min-p and typical-p leave out,
// in that order. Zero turns a control off.
void filter_logits(std::span<float> logits, float temperature, int top_k, float top_p, float min_p,
                   float typical_p);

struct Sample {
  int token;
  // The log of the sum of exp(logits), or NaN if they are no distribution.
  double logsumexp;
};

// The token at `quantile` of the distribution in the order of the ids, or the likeliest if that
// is negative.
Sample sample(std::span<const float> logits, double quantile);

}  // namespace graft::GRAFT_VARIANT
