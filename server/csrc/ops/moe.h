// A dropless mixture of experts: sort the tokens by expert, multiply in groups, scatter back.
#pragma once

#include <variant>

#include "ops/pointwise.h"

namespace graft::GRAFT_VARIANT {

using Linears = std::vector<std::shared_ptr<Linear>>;

// Python's classes of these names explain them.
struct RoutingConfig {
  int top_k;
  bool renormalize, sigmoid;
  std::vector<float> biases;
  int num_groups, top_groups;
  std::vector<float> scales;
};
// Its alpha and its limit.
using ClampedSwiglu = std::pair<float, float>;
using ExpertActivation = std::variant<Activation, ClampedSwiglu>;

Op fused_moe(View x, View scores, RoutingConfig config, Linears gate_up, Linears down,
             ExpertActivation activation, View out);

// Each of the equal runs of x's columns goes through its own weight, like an expert that every token takes.
Op linear_per_head(View x, Linears weights, View out);

}  // namespace graft::GRAFT_VARIANT
