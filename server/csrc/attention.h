// Paged attention.
#pragma once

#include "batch.h"

namespace graft::GRAFT_VARIANT {

constexpr int kBlockTokens = kStrip;

// One layer's keys and values. For each block and head it holds the keys as [feature][token], so
// that a vector spans tokens, then the values as [token][feature].
class Cache {
 public:
  Cache(Type type, int blocks, int heads, int head_size)
      : type(type),
        blocks(blocks),
        heads(heads),
        head_size(head_size),
        padded_size(round_up(head_size, kStrip)),
        pages_(size_t(blocks) * heads * 2 * kBlockTokens * padded_size * size_of(type)) {}

  template <class T>
  T* keys(int block, int head) const {
    return reinterpret_cast<T*>(pages_.data()) +
           (size_t(block) * heads + head) * 2 * kBlockTokens * padded_size;
  }
  template <class T>
  T* values(int block, int head) const {
    return keys<T>(block, head) + kBlockTokens * padded_size;
  }
  size_t bytes() const { return pages_.size(); }

  const Type type;
  const int blocks, heads, head_size, padded_size;

 private:
  Pages pages_;
};

// A row of `qkv` is all query heads, then the keys, then the values. A row of `angles` is one
// position's cosines, then its sines. Turns queries and keys in place, and caches keys and values.
Op rotate_and_cache(View qkv, std::optional<View> angles, std::shared_ptr<Cache> cache);

// KV head h serves query heads [head_bounds[h], head_bounds[h + 1]). A token sees at most
// `window` tokens, itself included, or all if that is zero.
Op attention(View qkv, std::shared_ptr<Cache> cache, std::vector<int> head_bounds, float scale, int window,
             bool causal, View out);

}  // namespace graft::GRAFT_VARIANT
