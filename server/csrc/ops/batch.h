// What the kernels of one step share: its rows, its threads and its scratch memory.
#pragma once

#include <functional>
#include <memory>
#include <stdexcept>
#include <vector>

#include "base/thread_pool.h"
#include "matmul/matrix.h"

namespace graft::GRAFT_VARIANT {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Activations: a row for each token.
struct View {
  float* data;
  int rows, columns;
  float* operator[](int row) const { return data + size_t(row) * columns; }
  View slice(int begin, int end) const { return {(*this)[begin], end - begin, columns}; }
};

// Some of a view's columns.
struct Columns {
  float* data;
  int rows, columns;
  size_t stride;
  float* operator[](int row) const { return data + row * stride; }
};

// Consecutive tokens that use one adapter.
struct AdapterSpan {
  int begin, end;
  const Adapter* adapter;
};

// Consecutive tokens of one sequence, of which the first is at `start`.
struct Row {
  int first_token, length, start;
  // For each cache group.
  std::vector<std::vector<int>> block_tables;
  const Adapter* adapter;
  int prompt_length;
};

// All of a sequence's tokens in a step, which may be several rows.
struct SequenceSpan {
  int first_token, length, start, state_slot;
};

// Python's ForwardBatch, as the kernels read it.
struct Batch {
  std::vector<Row> rows;
  std::vector<SequenceSpan> sequences;
  // Sorted, and without the tokens that use no adapter.
  std::vector<AdapterSpan> spans;
  // For each token.
  std::vector<int> token_ids, positions, row_indices;

  int num_tokens() const { return token_ids.size(); }
  const Adapter* adapter_of(int token) const { return rows[row_indices[token]].adapter; }
};

// Grows to the largest step that it has seen.
template <class T>
class Scratch {
 public:
  T* take(size_t count) {
    if (!pages_ || pages_->size() < count * sizeof(T)) pages_.emplace(std::bit_ceil(count * sizeof(T)));
    return reinterpret_cast<T*>(pages_->data());
  }

 private:
  std::optional<Pages> pages_;
};

struct Engine {
  Engine(int threads, bool bfloat16_inputs) : pool(threads), bfloat16_inputs(bfloat16_inputs) {}

  ThreadPool pool;
  Arena weights;
  // The model's type allows a matmul to round its input, where that is faster.
  const bool bfloat16_inputs;
  Scratch<BFloat16> rounded, rounded_shrunk;
  Scratch<float> shrunk, staged, expert_rows, expert_gate_up, expert_activated;
};

// A kernel bound to its weights and buffers.
using Op = std::function<void(Engine&, const Batch&)>;

void require_room(const Batch& batch, const auto&... buffers) {
  require(((batch.num_tokens() <= buffers.rows) && ...), "the step has more tokens than its buffers");
}

}  // namespace graft::GRAFT_VARIANT
