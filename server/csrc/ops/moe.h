// A dropless mixture of experts: sort the tokens by expert, multiply in groups, scatter back.
#pragma once

#include "ops/pointwise.h"

namespace graft::GRAFT_VARIANT {

using Linears = std::vector<std::shared_ptr<Linear>>;

// Each token takes its `top_k` best experts, weighted by the softmax of their scores: over those
// that it takes if `renormalize`, and else over all.
Op fused_moe(View x, View scores, int top_k, Linears gate_up, Linears down, Activation activation, View out,
             bool renormalize);

}  // namespace graft::GRAFT_VARIANT
