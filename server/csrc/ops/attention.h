// Paged attention.
#pragma once

#include <span>

#include "ops/batch.h"

namespace graft::GRAFT_VARIANT {

constexpr int kBlockSize = kStrip;

// One layer's keys and values, in memory that its views share. For each block and head it holds the keys as
// [feature][token], so that a vector spans tokens, then the values as [token][feature]. Where the CPU
// multiplies pairs of bfloat16, they are [feature / 2][token][2] and [token / 2][feature][2].
class KvCache {
 public:
  KvCache(Type type, int blocks, int heads, int head_size)
      : type(type),
        blocks(blocks),
        heads(heads),
        head_size(head_size),
        padded_size(round_up(head_size, kStrip)),
        key_scales(heads, 1),
        value_scales(heads, 1),
        // A new block would open a huge page in every layer at once, and clearing them would stall the step.
        pages_(std::make_shared<Pages>(size_t(blocks) * heads * 2 * kBlockSize * padded_size * size_of(type),
                                       /*huge=*/false)),
        data_(pages_->data()),
        block_width_(heads * padded_size) {}

  // For a layer of one cache group, which may have other heads and another head size.
  KvCache view(int group, std::optional<std::pair<int, int>> shape) const {
    KvCache view = *this;
    view.group_ = group;
    std::tie(view.heads, view.head_size) = shape.value_or(std::pair(heads, head_size));
    view.padded_size = round_up(view.head_size, kStrip);
    require(group >= 0 && view.heads * view.padded_size <= block_width_, "the view does not fit the cache");
    view.key_scales.resize(view.heads, 1), view.value_scales.resize(view.heads, 1);
    return view;
  }
  // Empty if the row has none for this group.
  std::span<const int> block_table(const Row& row) const {
    if (group_ >= int(row.block_tables.size())) return {};
    return row.block_tables[group_];
  }

  template <class T>
  T* keys(int block, int head) const {
    return reinterpret_cast<T*>(data_) + (size_t(block) * block_width_ + head * padded_size) * 2 * kBlockSize;
  }
  template <class T>
  T* values(int block, int head) const {
    return keys<T>(block, head) + kBlockSize * padded_size;
  }
  size_t bytes() const { return pages_->size(); }
  void set_scales(std::vector<float> of_keys, std::vector<float> of_values) {
    require(type == Type::float8 && int(of_keys.size()) == heads && int(of_values.size()) == heads,
            "only an FP8 cache has scales, one for each head");
    key_scales = std::move(of_keys), value_scales = std::move(of_values);
  }

  const Type type;
  const int blocks;
  int heads, head_size, padded_size;
  // For each head. FP8 holds a feature divided by its scale.
  std::vector<float> key_scales, value_scales;

 private:
  std::shared_ptr<Pages> pages_;
  void* data_;
  // The features that a block has room for, for one token's keys.
  int block_width_;
  int group_ = 0;
};

// Writes each token's cosines and then its sines, times the attention_scaling. A token takes the row of
// `inv_freq` for the longer of its prompt and the sequence up to itself, or the last row.
Op rope_cos_sin(View inv_freq, float attention_scaling, View out);

// Rotates every head in place, pairing its halves.
Op rope(View queries, View cos_sin, int head_size);

// A row of `qkv` is all query heads, then the keys, then the values. Rotates queries and keys in
// place, pairing a head's halves or else neighbours, and caches keys and values.
Op rope_and_cache(View qkv, std::optional<View> cos_sin, std::shared_ptr<KvCache> cache, bool interleaved);

// KV head h serves query heads [head_bounds[h], head_bounds[h + 1]). A token sees at most
// `window` tokens, itself included, or all if that is zero; unless `causal`, it sees as far ahead as behind.
// A soft cap of zero is none. `sinks` is empty, or has for each query head a score that joins its softmax.
Op attention(View qkv, std::shared_ptr<KvCache> cache, std::vector<int> head_bounds, float scale, int window,
             bool causal, float soft_cap, std::vector<float> sinks, View out);

}  // namespace graft::GRAFT_VARIANT
