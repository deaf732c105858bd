// Kernels that treat each token alone.
#pragma once

#include "batch.h"

namespace graft::GRAFT_VARIANT {

enum class Activation { silu, gelu, gelu_tanh, relu };

// If x is twice as wide as out, its first half is activated and gates the second.
void activate_rows(Pool& pool, Activation activation, int rows, View x, View out);
Op activate(View x, Activation activation, View out);

// Looks up each token's id, or its position. The table holds entries from `first` on, and the
// others give zeros.
Op embed(std::shared_ptr<Linear> table, int first, bool by_position, float scale, View out);

// residual += delta_scale * delta, then out = norm(residual). `out` may be `residual`.
Op norm(View residual, std::optional<View> delta, float delta_scale, std::vector<float> weight,
        std::vector<float> bias, float epsilon, bool centered, View out);

}  // namespace graft::GRAFT_VARIANT
