// The kinds of quantized weights, and what describes a matrix of them.
#pragma once

#include <vector>

#include "base/tile.h"

namespace graft::GRAFT_VARIANT {

// A table's four bits choose among sixteen values. HQQ's codes are integers whose zeros are floats.
// Those from q8 on are multiplied as integers, and have no codec.
enum class QuantType { int4, int8, fp8, table, rough_table, hqq4, hqq3, hqq2, q8, q4, q4k, q5k, q6k };

// What all panels of a quantized matrix share. A weight is scale * (its code's value - zero).
struct Quantization {
  static constexpr int kIntegerGroup = 32;

  QuantType code;
  // Whether codes are widened to pairs of bfloat16, and meet inputs that are rounded to the same.
  bool in_pairs = false;
  // Stored columns: `groups` runs of `group` that each share a scale and a zero.
  int groups, group;
  // The input of each stored column; empty if they come in order. Those past the last are padding.
  std::vector<int> order;
  // The low and the high bytes of the table's values, repeated across a vector.
  Bits low_bytes{}, high_bytes{};
  // Of the K kinds: whether each group starts a super-block, whose groups share their float16 scales.
  std::vector<uint8_t> starts_block;
  int blocks = 0;

  int columns() const { return groups * group; }
  bool is_integer() const { return code >= QuantType::q8; }
  bool has_blocks() const { return code >= QuantType::q4k; }
  bool has_mins() const { return code == QuantType::q4k || code == QuantType::q5k; }
  int bits() const {
    using enum QuantType;
    if (code == int8 || code == fp8 || code == q8) return 8;
    return code == q6k ? 6 : code == q5k ? 5 : code == hqq3 ? 3 : code == hqq2 ? 2 : 4;
  }
  // Codes of 5 or 6 bits come a byte each.
  int source_bits() const { return bits() > 4 ? 8 : bits(); }
  // Of one zero, or none if the code has no zeros.
  int zero_bytes() const {
    return code <= QuantType::int8 ? 1 : code >= QuantType::hqq4 && !is_integer() ? sizeof(float) : 0;
  }
  size_t output_bytes() const {
    if (has_blocks()) return blocks * (1 + has_mins()) * sizeof(Float16) + groups * (2 + group * bits() / 8);
    return groups * ((is_integer() ? sizeof(Float16) : sizeof(float)) + zero_bytes() + group * bits() / 8);
  }
  // The numbers in a row of inputs once it is staged.
  int staged_width() const { return round_up(columns() + groups, kLanes); }
  bool stages_like(const Quantization& other) const {
    return code == other.code && groups == other.groups && group == other.group && order == other.order;
  }
};

}  // namespace graft::GRAFT_VARIANT
