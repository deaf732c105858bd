// Kernels that treat each token alone.
#pragma once

#include <tuple>

#include "ops/activation.h"
#include "ops/batch.h"

namespace graft::GRAFT_VARIANT {

// If x is twice as wide as out, its first half is activated and gates the second.
void activate_rows(ThreadPool& pool, Activation activation, int rows, View x, View out);
Op activate(View x, Activation activation, View out);

// residual += delta_scale * delta, then out = norm(residual). `out` may be `residual`. An
// adapter's gain and shift at `module_id` take the place of the weight and the bias.
Op norm(View residual, std::optional<View> delta, float delta_scale, std::vector<float> weight,
        std::vector<float> bias, float epsilon, bool centered, int module_id, View out);

// The same in place for each head among `width` columns from `first`. The weight is one head's or all.
Op qk_norm(View x, int first, int width, int head_size, std::vector<float> weight, std::vector<float> bias,
           float epsilon, bool centered, int module_id);

// out += x, times the sigmoid of the gate's first column if there is one. Then out *= scale.
Op add(View x, std::optional<View> gate, View out, float scale);

// out = activation(gate) * x. `out` may be either of them.
Op gate(Columns gate, Activation activation, Columns x, Columns out);

// The first column in x, the first in out, and how many.
using ColumnRun = std::tuple<int, int, int>;
Op copy_columns(View x, std::vector<ColumnRun> runs, View out);

// x *= 1 + beta * log(1 + position / period), where the division rounds down.
Op scale_by_position(Columns x, float beta, int period);

}  // namespace graft::GRAFT_VARIANT
