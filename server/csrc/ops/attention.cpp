#include "ops/attention.h"

#include <cmath>

namespace graft::GRAFT_VARIANT {
namespace {

// DeepSeek's latent and the features that rotate.
constexpr int kMaxHeadSize = 576;
// Keys come in tiles at absolute positions, so a query's sums do not depend on its prompt's chunks.
constexpr int kKeyTile = 256;
constexpr int kTaskQueries = 8 * kTileRows;

void require_blocks(const Batch& batch, const KvCache& cache) {
  for (const Row& row : batch.rows) {
    const int needed = ceil_div(row.start + row.length, kBlockSize);
    const auto exists = [&](int block) { return block >= 0 && block < cache.blocks; };
    const auto table = cache.block_table(row);
    require(int(table.size()) >= needed && std::all_of(table.begin(), table.end(), exists),
            "a row's blocks are missing or outside the cache");
  }
}

void apply_rope(float* head, const float* cos_sin, int half) {
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Vec cosine = load(cos_sin + i, left), sine = load(cos_sin + half + i, left);
    const Vec first = load(head + i, left), second = load(head + half + i, left);
    store(head + i, first * cosine - second * sine, left);
    store(head + half + i, second * cosine + first * sine, left);
  }
}

void apply_rope_interleaved(float* head, const float* cos_sin, int half) {
  for (int i = 0; i < half; ++i) {
    const float cosine = cos_sin[i], sine = cos_sin[half + i], first = head[2 * i], second = head[2 * i + 1];
    head[2 * i] = first * cosine - second * sine;
    head[2 * i + 1] = second * cosine + first * sine;
  }
}

// Near zero, where scores mostly are, the form with exp would cancel.
GRAFT_INLINE Vec tanh(Vec x) {
  const Vec square = x * x;
  Vec series = splat(62.0f / 2835);
  for (float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) series = fma(series, square, splat(term));
  return square < 0.0625f ? series * x : 1.0f - 2.0f / (exp(x + x) + 1.0f);
}

// For x <= 0, in half the operations of exp. It is good to 1.1e-4, and bfloat16 only to 3.9e-3.
GRAFT_INLINE Vec rough_exp(Vec x) {
  // Adding 1.5 * 2^23 leaves the nearest integer n in the low bits; then e^x = 2^n * 2^r.
  const Vec log2_e = splat(1.44269504f), shifted = fma(x, log2_e, splat(12582912.0f));
  const Vec r = fma(x, log2_e, 12582912.0f - shifted);
  Vec series = splat(0.05500893f);
  for (float term : {0.24221096f, 0.69328293f, 1.0f}) series = fma(series, r, splat(term));
  return x < -87.0f ? Vec{} : (Vec)((Bits)series + ((Bits)shifted << 23));
}

template <class Body>
GRAFT_INLINE void with_cache_type(const KvCache& cache, Body&& body) {
  if (cache.type == Type::float8) return body.template operator()<Float8>();
  with_type(cache.type, body);
}

template <class T>
constexpr bool kInPairs = kHasBf16Dot && std::is_same_v<T, BFloat16>;
// How many numbers one lane of a matmul takes in.
template <class T>
constexpr int kGroup = kInPairs<T> ? 2 : 1;

template <class T>
constexpr bool kScaled = std::is_same_v<T, Float8>;

template <class T>
void cache_head(const KvCache& cache, int block, int slot, int head, const float* key, const float* value) {
  constexpr int group = kGroup<T>;
  const int size = cache.head_size;
  T narrow_key[kMaxHeadSize], narrow_value[kMaxHeadSize];
  for (int i = 0; i < size; i += kLanes) {
    const Vec keys = load(key + i, size - i), values = load(value + i, size - i);
    store(narrow_key + i, kScaled<T> ? keys / cache.key_scales[head] : keys);
    store(narrow_value + i, kScaled<T> ? values / cache.value_scales[head] : values);
  }
  T* keys = cache.keys<T>(block, head) + slot * group;
  for (int i = 0; i < size; i += group) std::memcpy(keys + i * kBlockSize, narrow_key + i, group * sizeof(T));
  T* values = cache.values<T>(block, head) + slot / group * group * cache.padded_size + slot % group;
  for (int i = 0; i < size; ++i) values[i * group] = narrow_value[i];
}

// One head of one token, which sees keys [first_key, end_key).
struct Query {
  const float* features;
  float* out;
  int first_key, end_key;
  // Null if it has none.
  const float* sink;
};

// A running softmax for a few queries that read the same KV head, in the order of their tokens.
template <class T, int Rows>
class QueryTile {
  using Factor = std::conditional_t<kInPairs<T>, BFloat16, float>;
  static constexpr int kStep = kGroup<T>;

  GRAFT_INLINE static auto factor_at(const Factor* from) {
    return read<std::conditional_t<kInPairs<T>, uint32_t, float>>(from);
  }
  GRAFT_INLINE static auto lanes_at(const T* from) {
    if constexpr (kInPairs<T>) {
      return read<Bits>(from);
    } else {
      return load(from);
    }
  }

 public:
  QueryTile(const KvCache& cache, const int* blocks, int head, const Query* queries, float scale,
            float soft_cap)
      : cache_(cache), blocks_(blocks), head_(head), queries_(queries), soft_cap_(soft_cap) {
    if constexpr (kScaled<T>) scale *= cache.key_scales[head];
    if (soft_cap) scale /= soft_cap;
    for (int r = 0; r < Rows; ++r) {
      for (int i = 0; i < cache.padded_size; i += kLanes) {
        store(scaled_[r] + i, load(queries[r].features + i, cache.head_size - i) * scale);
        store(weighted_[r] + i, Vec{});
      }
      // Finite, so that a tile with no visible key changes nothing.
      highest_[r] = queries[r].sink ? *queries[r].sink : -3e38f;
      total_[r] = queries[r].sink ? 1 : 0;
    }
  }

  void run() {
    const int first_key = queries_[0].first_key, end_key = queries_[Rows - 1].end_key;
    for (int tile = first_key / kKeyTile * kKeyTile; tile < end_key; tile += kKeyTile) {
      const int begin = std::max(first_key, tile), end = std::min(end_key, tile + kKeyTile);
      const int first_block = begin / kBlockSize, blocks = ceil_div(end, kBlockSize) - first_block;
      for_each_tile<Rows>(blocks, [&]<int Blocks>(int block) { score<Blocks>(first_block + block); });
      weigh(first_block * kBlockSize, end);
      for_each_tile<Rows>(cache_.padded_size / kStrip,
                          [&]<int Strips>(int strip) { add_values<Strips>(strip * kStrip, begin, end); });
    }
    for (int r = 0; r < Rows; ++r) {
      if constexpr (kScaled<T>) total_[r] /= cache_.value_scales[head_];
      for (int i = 0; i < cache_.head_size; i += kLanes) {
        store(queries_[r].out + i, load(weighted_[r] + i) / total_[r], cache_.head_size - i);
      }
    }
  }

 private:
  template <int Blocks>
  __attribute__((noinline)) void score(int first_block) {
    const T* keys[Blocks];
    for (int b = 0; b < Blocks; ++b) keys[b] = cache_.keys<T>(blocks_[first_block + b], head_);
    const int size = cache_.head_size, to_values = kBlockSize * cache_.padded_size;
    Vec sums[Rows][Blocks * kStripVecs];
    for_each_sum(sums, [](Vec& sum, int, int) { sum = Vec{}; });
    for (int i = 0; i < size; i += kStep) {
      GRAFT_UNROLL
      for (int b = 0; b < Blocks; ++b) prefetch(keys[b] + to_values + i * kBlockSize);
      add_outer_product(
          sums, [&](int r) { return factor_at(scaled_[r] + i); },
          [&](int v) {
            return lanes_at(keys[v / kStripVecs] + i * kBlockSize + v % kStripVecs * kLanes * kStep);
          });
    }
    const int offset = first_block * kBlockSize % kKeyTile;
    for_each_sum(sums, [&](Vec sum, int r, int v) { store(scores_[r] + offset + v * kLanes, sum); });
  }

  // Hidden keys come to weigh exactly zero, whatever the cache held.
  void cap_and_hide(int r, int begin, int end) {
    const Query& query = queries_[r];
    for (int key = begin; key < end; key += kLanes) {
      if (!soft_cap_ && key >= query.first_key && key + kLanes <= query.end_key) continue;
      float* const place = scores_[r] + key % kKeyTile;
      Vec scores = soft_cap_ ? soft_cap_ * tanh(load(place)) : load(place);
      scores = lane_numbers() < float(query.first_key - key) ? splat(-INFINITY) : scores;
      store(place, lane_numbers() < float(query.end_key - key) ? scores : splat(-INFINITY));
    }
  }

  // Turns scores into weights. The queries go side by side, since each one's operations form a chain.
  __attribute__((noinline)) void weigh(int begin, int end) {
    if (soft_cap_ || begin < queries_[Rows - 1].first_key || round_up(end, kLanes) > queries_[0].end_key) {
      for (int r = 0; r < Rows; ++r) cap_and_hide(r, begin, end);
    }
    const int first = begin % kKeyTile, last = first + end - begin;
    Vec highest[Rows][1], totals[Rows][1] = {};
    for_each_sum(highest, [&](Vec& own, int r, int) { own = splat(highest_[r]); });
    for (int i = first; i < last; i += kLanes) {
      for_each_sum(highest, [&](Vec& own, int r, int) { own = max(load(scores_[r] + i), own); });
    }
    for_each_sum(highest, [&](Vec& own, int, int) { own = splat(max(own)); });
    for (int i = first; i < last; i += kLanes) {
      for_each_sum(totals, [&](Vec& total, int r, int) __attribute__((always_inline)) {
        const Vec lowered = load(scores_[r] + i) - highest[r][0];
        const Vec weights = kInPairs<T> ? rough_exp(lowered) : exp(lowered);
        store(weights_[r] + i, weights);
        total += weights;
      });
    }
    for (int r = 0; r < Rows; ++r) {
      decay_[r] = exp(highest_[r] - highest[r][0])[0];
      highest_[r] = highest[r][0][0];
      total_[r] = total_[r] * decay_[r] + sum(totals[r][0]);
    }
  }

  template <int Strips>
  __attribute__((noinline)) void add_values(int column, int begin, int end) {
    const int stride = cache_.padded_size;
    Vec sums[Rows][Strips * kStripVecs];
    for_each_sum(sums,
                 [&](Vec& sum, int r, int v) { sum = load(weighted_[r] + column + v * kLanes) * decay_[r]; });
    const auto values_of = [&](int key) {
      return cache_.values<T>(blocks_[key / kBlockSize], head_) + key % kBlockSize * stride + column * kStep;
    };
    const int whole_end = end / kStep * kStep;
    for (int key = begin / kStep * kStep; key < whole_end;) {
      const int count = std::min(whole_end - key, kBlockSize - key % kBlockSize);
      const T* values = values_of(key);
      const Factor* weights = weights_[0] + key % kKeyTile;
      for (int i = 0; i < count; i += kStep, values += kStep * stride) {
        add_outer_product(
            sums, [&](int r) { return factor_at(weights + r * kKeyTile + i); },
            [&](int v) { return lanes_at(values + v * kLanes * kStep); });
      }
      key += count;
    }
    if constexpr (kInPairs<T>) {
      // The other half of the last pair may be a NaN that an earlier request left.
      if (whole_end < end) {
        const T* values = values_of(whole_end);
        add_outer_product(
            sums, [&](int r) { return factor_at(weights_[r] + whole_end % kKeyTile); },
            [&](int v) { return lanes_at(values + v * kLanes * kStep) & 0xffff; });
      }
    }
    for_each_sum(sums, [&](Vec sum, int r, int v) { store(weighted_[r] + column + v * kLanes, sum); });
  }

  const KvCache& cache_;
  const int* blocks_;
  const int head_;
  const Query* queries_;
  const float soft_cap_;
  alignas(64) Factor scaled_[Rows][kMaxHeadSize], weights_[Rows][kKeyTile];
  alignas(64) float scores_[Rows][kKeyTile], weighted_[Rows][kMaxHeadSize];
  float highest_[Rows], total_[Rows], decay_[Rows];
};

// Queries [begin, end) of a row and a KV head, counted token by token and then head by head.
struct Task {
  const Row* row;
  int head, begin, end;
};

}  // namespace

Op rope_cos_sin(View inv_freq, float attention_scaling, View out) {
  const int half = inv_freq.columns;
  require(inv_freq.rows > 0 && out.columns == 2 * half, "the buffer does not fit the inv_freq");
  return [=](Engine& engine, const Batch& batch) {
    require_room(batch, out);
    engine.pool.run_rows(batch.num_tokens(), 16 * half, [&](int token) {
      const int position = batch.positions[token];
      const int length = std::max(batch.rows[batch.row_indices[token]].prompt_length, position + 1);
      const float* own = inv_freq[std::min(length, inv_freq.rows) - 1];
      for (int i = 0; i < half; ++i) {
        out[token][i] = std::cos(position * own[i]) * attention_scaling;
        out[token][half + i] = std::sin(position * own[i]) * attention_scaling;
      }
    });
  };
}

Op rope(View queries, View cos_sin, int head_size) {
  require(head_size > 0 && queries.columns % head_size == 0 && cos_sin.columns <= head_size,
          "the buffers do not fit the heads");
  return [=](Engine& engine, const Batch& batch) {
    require_room(batch, queries, cos_sin);
    engine.pool.run_rows(batch.num_tokens(), queries.columns / 2, [&](int token) {
      for (int column = 0; column < queries.columns; column += head_size) {
        apply_rope(queries[token] + column, cos_sin[token], cos_sin.columns / 2);
      }
    });
  };
}

Op rope_and_cache(View qkv, std::optional<View> cos_sin, std::shared_ptr<KvCache> cache, bool interleaved) {
  const int size = cache->head_size, query_heads = qkv.columns / size - 2 * cache->heads;
  require(size <= kMaxHeadSize, "the CPU kernels take heads of up to 576 features");
  require(query_heads > 0 && (!cos_sin || cos_sin->columns <= size), "the buffers do not fit the cache");
  return [=](Engine& engine, const Batch& batch) {
    require_room(batch, qkv);
    require_blocks(batch, *cache);
    if (cos_sin) require_room(batch, *cos_sin);
    engine.pool.run_rows(batch.num_tokens(), qkv.columns / 2, [&](int token) {
      const int position = batch.positions[token];
      for (int head = 0; cos_sin && head < query_heads + cache->heads; ++head) {
        (interleaved ? apply_rope_interleaved : apply_rope)(qkv[token] + head * size, (*cos_sin)[token],
                                                            cos_sin->columns / 2);
      }
      const int block = cache->block_table(batch.rows[batch.row_indices[token]])[position / kBlockSize];
      with_cache_type(*cache, [&]<class T>() {
        for (int head = 0; head < cache->heads; ++head) {
          const float* key = qkv[token] + (query_heads + head) * size;
          cache_head<T>(*cache, block, position % kBlockSize, head, key, key + cache->heads * size);
        }
      });
    });
  };
}

Op attention(View qkv, std::shared_ptr<KvCache> cache, std::vector<int> head_bounds, float scale, int window,
             bool causal, float soft_cap, std::vector<float> sinks, View out) {
  const int size = cache->head_size;
  require(size <= kMaxHeadSize && int(head_bounds.size()) == cache->heads + 1 && head_bounds[0] == 0 &&
              std::is_sorted(head_bounds.begin(), head_bounds.end()) &&
              out.columns == head_bounds.back() * size && qkv.columns >= out.columns &&
              (sinks.empty() || int(sinks.size()) == head_bounds.back()),
          "the heads do not fit the buffers");
  return [=](Engine& engine, const Batch& batch) {
    require_room(batch, qkv);
    require_room(batch, out);
    require_blocks(batch, *cache);
    std::vector<Task> tasks;
    for (const Row& row : batch.rows) {
      for (int head = 0; head < cache->heads; ++head) {
        const int queries = row.length * (head_bounds[head + 1] - head_bounds[head]);
        for (int begin = 0; begin < queries; begin += kTaskQueries) {
          tasks.push_back({&row, head, begin, std::min(queries, begin + kTaskQueries)});
        }
      }
    }
    engine.pool.run(tasks.size(), [&](int index) {
      const auto [row, head, begin, end] = tasks[index];
      const int group = head_bounds[head + 1] - head_bounds[head];
      Query queries[kTaskQueries];
      for (int i = begin; i < end; ++i) {
        const int token = row->first_token + i / group, column = (head_bounds[head] + i % group) * size;
        const int through = batch.positions[token] + 1, length = row->start + row->length;
        const int reach = window ? window : length;
        queries[i - begin] = {qkv[token] + column, out[token] + column, std::max(0, through - reach),
                              causal ? through : through + std::min(length - through, reach - 1),
                              sinks.empty() ? nullptr : &sinks[column / size]};
      }
      const int count = end - begin, kv_head = head;
      const int* blocks = cache->block_table(*row).data();
      with_cache_type(*cache, [&]<class T>() {
        for (int first = 0; first < count; first += kTileRows) {
          with_constant<kTileRows>(count - first, [&]<int Rows>() {
            QueryTile<T, Rows>(*cache, blocks, kv_head, queries + first, scale, soft_cap).run();
          });
        }
      });
    });
  };
}

}  // namespace graft::GRAFT_VARIANT
