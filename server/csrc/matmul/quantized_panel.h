// Quantized panels. For each group a panel holds its scales, its zeros if it has any, and its lines.
#pragma once

#include "matmul/panel.h"

namespace graft::GRAFT_VARIANT {

// What each of a table's codes stands for.
void set_table(Quantization& quantization, std::span<const float, 16> values);

void pack_quantized_panel(const Source& source, const Matrix& matrix, int panel);

// Writes a row of inputs as a quantized matmul reads it: in stored order, then each group's sum.
void stage_row(const Matrix& matrix, const float* x, float* staged);

// The job's rows are staged ones.
void matmul_quantized_panel(const PanelMatmul& job, const Matrix& matrix, int panel);

}  // namespace graft::GRAFT_VARIANT
