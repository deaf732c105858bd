#include "ops/recurrent.h"

#include <cmath>

namespace graft::GRAFT_VARIANT {
namespace {

constexpr int kConvChannels = 512;
// A head's state lies in strips of [key_size][this many values], and the last may be narrower. Strips are
// independent of each other, and one stays in the first level of the cache for a whole chunk.
constexpr int kStateVecs = 4, kStateStrip = kStateVecs * kLanes;
constexpr float kL2Epsilon = 1e-6f;

void require_slots(const Batch& batch, View states) {
  for (const SequenceSpan& sequence : batch.sequences) {
    require(sequence.state_slot >= 0 && sequence.state_slot < states.rows, "no such state slot");
  }
}

float inverse_length(const float* x, int size) {
  Vec squares{};
  for (int i = 0; i < size; i += kLanes) squares = fma(load(x + i, size - i), load(x + i, size - i), squares);
  return 1 / std::sqrt(sum(squares) + kL2Epsilon);
}

using StripRow = std::array<Vec, kStateVecs>;

// Whole strips have a width that the compiler knows.
template <bool Whole>
struct Strip {
  float* state;
  int key_size, own_width;

  GRAFT_INLINE int width() const { return Whole ? kStateStrip : own_width; }

  template <class Body>
  GRAFT_INLINE static StripRow map(Body body) {
    StripRow row;
    GRAFT_UNROLL
    for (int v = 0; v < kStateVecs; ++v) row[v] = body(v);
    return row;
  }
  GRAFT_INLINE Vec get(const float* row, int v) const { return load(row + v * kLanes, width() - v * kLanes); }
  GRAFT_INLINE void set(float* row, int v, Vec value) const {
    store(row + v * kLanes, value, width() - v * kLanes);
  }

  // key S
  GRAFT_INLINE StripRow read(const float* key) const {
    StripRow sums{};
    for (int k = 0; k < key_size; ++k) {
      sums = map([&](int v) { return fma(splat(key[k]), get(state + k * width(), v), sums[v]); });
    }
    return sums;
  }

  // S = decay * S + outer(key, value), and then query S.
  GRAFT_INLINE StripRow update(float decay, const float* key, StripRow value, const float* query) const {
    StripRow sums{};
    for (int k = 0; k < key_size; ++k) {
      float* const row = state + k * width();
      const Vec of_key = splat(key[k]), of_query = splat(query[k]);
      sums = map([&](int v) {
        const Vec updated = fma(of_key, value[v], get(row, v) * decay);
        set(row, v, updated);
        return fma(of_query, updated, sums[v]);
      });
    }
    return sums;
  }
};

// One token's inputs for one strip of one head.
struct ScanToken {
  int index, head;
  const float *query, *key, *value;
  float dt, decay;
};

// `rule(strip, token)` moves the strip on, and returns the token's results.
template <class Rule>
Op scan(View qkv, Columns dt, ScanConfig config, View states, View out, Rule rule) {
  const std::vector<int>& bounds = config.head_bounds;
  require(bounds.size() > 1 && bounds[0] == 0 && std::is_sorted(bounds.begin(), bounds.end()),
          "bad head bounds");
  const int heads = bounds.back(), key_size = config.key_size, value_size = config.value_size;
  const int key_width = (bounds.size() - 1) * key_size, strips = ceil_div(value_size, kStateStrip);
  require(out.columns == heads * value_size && qkv.columns == 2 * key_width + out.columns &&
              dt.columns == heads && states.columns == key_size * out.columns &&
              int(config.rates.size()) == heads && int(config.dt_bias.size()) == heads,
          "the heads do not fit the buffers");
  std::vector<int> group_of;
  for (size_t group = 1; group < bounds.size(); ++group) group_of.resize(bounds[group], group - 1);

  return [=](Engine& engine, const Batch& batch) {
    require_room(batch, qkv, dt, out);
    require_slots(batch, states);
    // Heads come first, so that a long prompt is shared among the threads.
    const int sequences = batch.sequences.size();
    engine.pool.run(heads * sequences * strips, [&](int task) {
      const SequenceSpan& sequence = batch.sequences[task / strips % sequences];
      const int head = task / strips / sequences, first = task % strips * kStateStrip;
      const int width = std::min(kStateStrip, value_size - first), column = head * value_size + first;
      float* const state = states[sequence.state_slot] + size_t(column) * key_size;
      if (sequence.start == 0) std::fill_n(state, key_size * width, 0.0f);
      const auto run = [&](auto strip) {
        for (int index = sequence.first_token; index < sequence.first_token + sequence.length; ++index) {
          const float raw = dt[index][head] + config.dt_bias[head];
          const float softplus = raw > 20 ? raw : std::log1p(std::exp(raw));
          const float step = std::clamp(softplus, config.dt_limit.first, config.dt_limit.second);
          const float* query = qkv[index] + group_of[head] * key_size;
          // This exp gives zero rather than a subnormal number, which would be slow to multiply by.
          const float decay = exp(splat(step * config.rates[head]))[0];
          const float* value = qkv[index] + 2 * key_width + column;
          const StripRow results =
              rule(strip, ScanToken{index, head, query, query + key_width, value, step, decay});
          for (int v = 0; v < kStateVecs; ++v) strip.set(out[index] + column, v, results[v]);
        }
      };
      width == kStateStrip ? run(Strip<true>{state, key_size, width})
                           : run(Strip<false>{state, key_size, width});
    });
  };
}

}  // namespace

Op causal_conv1d(View x, std::vector<float> taps, std::vector<float> bias, Activation activation, View states,
                 View out) {
  const int channels = x.columns, kept = taps.size() / channels - 1,
            blocks = ceil_div(channels, kConvChannels);
  require(out.columns == channels && int(bias.size()) == channels && kept >= 0 &&
              states.columns == kept * channels && out.data != x.data,
          "the convolution's buffers do not fit");
  return [=](Engine& engine, const Batch& batch) {
    require_room(batch, x, out);
    require_slots(batch, states);
    const int sequences = batch.sequences.size();
    engine.pool.run(blocks * sequences, [&](int task) {
      const SequenceSpan& sequence = batch.sequences[task % sequences];
      const int first = task / sequences * kConvChannels, width = std::min(kConvChannels, channels - first);
      // The state's rows, and then the step's.
      const auto input = [&](int row) {
        return first + (row < kept ? states[sequence.state_slot] + row * channels
                                   : x[sequence.first_token + row - kept]);
      };
      for (int row = 0; sequence.start == 0 && row < kept; ++row) std::fill_n(input(row), width, 0.0f);
      for (int token = 0; token < sequence.length; ++token) {
        float* const total = out[sequence.first_token + token] + first;
        std::copy_n(&bias[first], width, total);
        for (int tap = 0; tap <= kept; ++tap) {
          const float *weights = &taps[tap * channels + first], *inputs = input(token + tap);
          for (int i = 0; i < width; ++i) total[i] = std::fma(weights[i], inputs[i], total[i]);
        }
        for (int i = 0; i < width; i += kLanes)
          store(total + i, activated(activation, load(total + i, width - i)), width - i);
      }
      for (int row = 0; row < kept; ++row) std::copy_n(input(sequence.length + row), width, input(row));
    });
  };
}

Op gated_delta_rule(View qkv, Columns dt, Columns beta, ScanConfig config, View states, View out) {
  require(beta.columns == dt.columns && beta.rows == dt.rows, "beta does not fit the heads");
  const float scale = 1 / std::sqrt(float(config.key_size));
  return scan(qkv, dt, config, states, out, [=](auto strip, const ScanToken& token) {
    // The key and the query stay as they are, and their lengths go into the factors.
    const float of_key = inverse_length(token.key, strip.key_size);
    const float of_query = inverse_length(token.query, strip.key_size) * scale;
    const float strength = of_key / (1 + std::exp(-beta[token.index][token.head]));
    const StripRow held = strip.read(token.key);
    const StripRow change = strip.map(
        [&](int v) { return (strip.get(token.value, v) - held[v] * (of_key * token.decay)) * strength; });
    const StripRow results = strip.update(token.decay, token.key, change, token.query);
    return strip.map([&](int v) { return results[v] * of_query; });
  });
}

Op mamba2_scan(View qkv, Columns dt, std::vector<float> skip, ScanConfig config, View states, View out) {
  require(int(skip.size()) == dt.columns, "the skip does not fit the heads");
  return scan(qkv, dt, config, states, out, [=](auto strip, const ScanToken& token) {
    const StripRow change = strip.map([&](int v) { return strip.get(token.value, v) * token.dt; });
    const StripRow results = strip.update(token.decay, token.key, change, token.query);
    return strip.map(
        [&](int v) { return fma(splat(skip[token.head]), strip.get(token.value, v), results[v]); });
  });
}

}  // namespace graft::GRAFT_VARIANT
