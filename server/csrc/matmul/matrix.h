// Weights, packed once into the order in which a matmul reads them.
#pragma once

#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/pages.h"
#include "base/thread_pool.h"
#include "base/tile.h"
#include "matmul/quantization.h"

namespace graft::GRAFT_VARIANT {

// Only a cache is of the last type.
enum class Type { float32, float16, bfloat16, float8 };

constexpr size_t size_of(Type type) { return type == Type::float32 ? 4 : type == Type::float8 ? 1 : 2; }

// Calls body.operator()<T>() with the element type.
template <class Body>
GRAFT_INLINE void with_type(Type type, Body&& body) {
  if (type == Type::float32) return body.template operator()<float>();
  if (type == Type::float16) return body.template operator()<Float16>();
  body.template operator()<BFloat16>();
}

// A row-major [outputs, inputs] matrix, as checkpoints store it.
struct Source {
  const void* data;
  Type type;
  int outputs, inputs;
  // If it is quantized: `data` holds codes and the type means nothing. Both are [outputs, groups].
  std::shared_ptr<const Quantization> quantization = {};
  const float* scales = nullptr;
  const void* zeros = nullptr;
  // Of the K kinds: [outputs, groups], and [outputs, groups, 2].
  const float* mins = nullptr;
  const int8_t* multipliers = nullptr;
};

// Panels of 64 outputs, the last one cut to whole strips. A panel is [input][output], or for
// bfloat16 [input / 2][output][2]: a pair widens with a shift and a mask, or multiplies as it is.
struct Matrix {
  static constexpr int kPanel = 64;

  std::byte* data = nullptr;
  Type type = Type::float32;
  int outputs = 0, inputs = 0;
  // If it is quantized, its panels are those of quantized_panel.h.
  std::shared_ptr<const Quantization> quantization = {};

  size_t output_bytes() const {
    if (quantization) return quantization->output_bytes();
    return (type == Type::bfloat16 ? round_up(inputs, 2) : inputs) * size_of(type);
  }
  size_t bytes() const { return round_up(outputs, kStrip) * output_bytes(); }
  int panels() const { return ceil_div(outputs, kPanel); }
  std::byte* panel(int index) const { return data + index * kPanel * output_bytes(); }
  int panel_outputs(int index) const { return std::min(kPanel, outputs - index * kPanel); }
  int panel_width(int index) const { return round_up(panel_outputs(index), kStrip); }
  size_t panel_bytes(int index) const { return panel_width(index) * output_bytes(); }
  // Of the quantized kinds, only for the integer ones in the order of their inputs.
  void read_row(int output, float* to) const;
};

// A fused projection. Its slices (q, k and v, say) are packed apart, so that each one's panels
// line up with those of its LoRA B.
class Linear {
 public:
  Linear(ThreadPool& pool, Arena& arena, const std::vector<Source>& sources, std::vector<float> bias,
         int module_id);

  std::vector<Matrix> slices;
  std::vector<float> bias;
  // Where adapters keep their LoRA for this projection.
  int module_id;
  int outputs = 0;
  int inputs() const { return slices[0].inputs; }
  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_;
  std::shared_ptr<std::byte> memory_;
};

// One slice of a projection gains scale * B * (A x)[first_rank : first_rank + B.inputs], and then
// becomes gain * itself + shift, unless those two are empty.
template <class M>
struct Expansion {
  M b;
  int first_rank;
  float scale;
  std::vector<float> gain, shift;
};

// The slices' A matrices are stacked, so that one matmul shrinks the input for all of them.
template <class M>
struct LoraWeights {
  M a;
  std::vector<std::optional<Expansion<M>>> slices;
};

// Rows of the embedding or the head that an adapter replaces or adds. The ids ascend.
template <class M>
struct TokenRows {
  std::vector<int> ids;
  M rows;
};

template <class M>
struct AdapterParts {
  std::unordered_map<int, LoraWeights<M>> loras;
  std::optional<TokenRows<M>> embedding, head;
};

class Adapter : public AdapterParts<Matrix> {
 public:
  Adapter(const AdapterParts<Source>& sources, int threads);

  const LoraWeights<Matrix>* find(int module_id) const {
    const auto found = loras.find(module_id);
    return found == loras.end() ? nullptr : &found->second;
  }
  size_t bytes() const { return pages_.size() + vector_bytes_; }

 private:
  size_t vector_bytes_ = 0;
  Pages pages_;
};

}  // namespace graft::GRAFT_VARIANT
