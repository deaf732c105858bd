// Kernels that keep a state for each sequence. They go token by token, so no chunk changes a result.
// Python's `Backend` defines what they compute.
#pragma once

#include "ops/activation.h"
#include "ops/batch.h"

namespace graft::GRAFT_VARIANT {

struct ScanConfig {
  std::vector<int> head_bounds;
  int key_size, value_size;
  std::vector<float> rates, dt_bias;
  std::pair<float, float> dt_limit;
};

// `taps` is [taps][channels]. Each of `states` has a row for each state slot.
Op causal_conv1d(View x, std::vector<float> taps, std::vector<float> bias, Activation activation, View states,
                 View out);
Op gated_delta_rule(View qkv, Columns dt, Columns beta, ScanConfig config, View states, View out);
Op mamba2_scan(View qkv, Columns dt, std::vector<float> skip, ScanConfig config, View states, View out);

}  // namespace graft::GRAFT_VARIANT
