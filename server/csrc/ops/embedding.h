// Looking tokens up.
#pragma once

#include "ops/batch.h"

namespace graft::GRAFT_VARIANT {

// The table holds entries from `first` on, and the others give zeros. With a module id, a token's
// adapter applies: the A there has a row for each entry.
Op embed(std::shared_ptr<Linear> table, int first, std::optional<int> module_id, bool by_position,
         float scale, View out);

}  // namespace graft::GRAFT_VARIANT
