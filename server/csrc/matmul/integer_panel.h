// Panels of q8 and q4, whose inputs are quantized too. For each group of 32 inputs a panel holds float16
// scales, and then lines with four bytes for each output. A byte of q4 holds inputs i and i + 4.
#pragma once

#include "matmul/panel.h"

namespace graft::GRAFT_VARIANT {

void pack_integer_panel(const Source& source, const Matrix& matrix, int panel);
void read_integer_row(const Matrix& matrix, int output, float* to);

// Quantizes a row of inputs in stored order, in place. A group's scale comes from that group alone.
void quantize_row(const Quantization& quantization, float* row);

// The job's rows are quantized ones.
void matmul_integer_panel(const PanelMatmul& job, const Matrix& matrix, int panel);

}  // namespace graft::GRAFT_VARIANT
