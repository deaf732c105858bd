// Panels whose inputs are quantized too. For each group of 32 inputs a panel holds:
//   float16 scales and any minimums, which the K kinds have only where a super-block starts;
//   for the K kinds, two rows of multipliers, a byte each;
//   lines with four bytes for each output. Below 8 bits, a byte holds the low nibbles of inputs i and i + 4,
//   and one or two more lines hold the bits above those.
#pragma once

#include "matmul/panel.h"

namespace graft::GRAFT_VARIANT {

// A super-block goes on while no output's scale or minimum changes, so a rank's share may start anywhere.
void find_blocks(Quantization& quantization, const float* scales, const float* mins, size_t outputs);

void pack_integer_panel(const Source& source, const Matrix& matrix, int panel);
void read_integer_row(const Matrix& matrix, int output, float* to);

// Quantizes a row of inputs in stored order, in place. A group's scale comes from that group alone.
void quantize_row(const Quantization& quantization, float* row);

// The job's rows are quantized ones.
void matmul_integer_panel(const PanelMatmul& job, const Matrix& matrix, int panel);

}  // namespace graft::GRAFT_VARIANT
