// Many rows times a quantized panel, whose codes are widened once for all of them.
#pragma once

#include "matmul/panel.h"

namespace graft::GRAFT_VARIANT {

// The rows that it takes at most.
constexpr int kMostWidenedRows = 192;

// Every sum grows as it does in matmul_quantized_panel, so the results have the same bits.
void matmul_widened_panel(const PanelMatmul& job, const Matrix& matrix, int panel);

}  // namespace graft::GRAFT_VARIANT
