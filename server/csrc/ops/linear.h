// Matmuls with LoRA, for a batch that mixes adapters.
#pragma once

#include <span>

#include "ops/batch.h"

namespace graft::GRAFT_VARIANT {

// Rows [begin, end) go through one projection. The spans lie within them.
struct Group {
  const Linear* weight;
  int begin, end;
  std::span<const AdapterSpan> spans;
};

// out = x W^T + bias + scale * (x A^T) B^T, for groups that cover the first `rows` rows.
void matmul(Engine& engine, std::span<const Group> groups, int rows, View x, View out);

// Applies one panel of a LoRA to the columns of `out` from `column` on. `shrunk` holds A x, and
// `rounded`, unless it is null, the same in bfloat16.
void expand(View shrunk, const BFloat16* rounded, const Expansion<Matrix>& expansion, int panel, View out,
            int column);

// Overwrites the logits of the tokens for which an adapter has head rows of its own.
void overwrite_logits(Engine& engine, View x, const TokenRows<Matrix>& head, View logits);

Op linear(View x, std::shared_ptr<Linear> weight, View out);

}  // namespace graft::GRAFT_VARIANT
