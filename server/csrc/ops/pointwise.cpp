#include "ops/pointwise.h"

#include <cmath>

namespace graft::GRAFT_VARIANT {
namespace {

// The mean of term(x) over a row.
template <class Term>
GRAFT_INLINE float mean(const float* x, int width, Term term) {
  Vec sums{};
  for (int i = 0; i < width; i += kLanes) {
    sums += lane_numbers() < float(width - i) ? term(load(x + i, width - i)) : Vec{};
  }
  return sum(sums) / width;
}

GRAFT_INLINE void add_scaled(float* to, const float* x, float scale, int width) {
  for (int i = 0; i < width; i += kLanes) {
    store(to + i, fma(splat(scale), load(x + i, width - i), load(to + i, width - i)), width - i);
  }
}

class Norm {
 public:
  Norm(std::vector<float> weight, std::vector<float> bias, float epsilon, bool centered, int module_id)
      : weight_(std::move(weight)),
        bias_(std::move(bias)),
        epsilon_(epsilon),
        centered_(centered),
        module_id_(module_id) {
    if (bias_.empty()) bias_.resize(weight_.size());
    require(bias_.size() == weight_.size(), "the norm's bias does not fit its weight");
  }

  void require_fit(const Batch& batch) const {
    for (const AdapterSpan& span : batch.spans) {
      const auto* own = span.adapter->find(module_id_);
      require(!own || (own->slices.size() == 1 && own->slices[0] &&
                       own->slices[0]->gain.size() == weight_.size()),
              "an adapter does not fit its norm");
    }
  }

  // With the weights from `first` on.
  void apply(const Adapter* adapter, const float* x, int first, int width, float* out) const {
    const auto* own = adapter ? adapter->find(module_id_) : nullptr;
    const float* gain = (own ? own->slices[0]->gain : weight_).data() + first;
    const float* shift = (own ? own->slices[0]->shift : bias_).data() + first;
    const float center = centered_ ? mean(x, width, [](Vec v) { return v; }) : 0;
    const float variance = mean(x, width, [&](Vec v) { return (v - center) * (v - center); });
    const float factor = 1 / std::sqrt(variance + epsilon_);
    for (int i = 0; i < width; i += kLanes) {
      const int left = width - i;
      const Vec normed = (load(x + i, left) - center) * factor;
      store(out + i, fma(normed, load(gain + i, left), load(shift + i, left)), left);
    }
  }

 private:
  std::vector<float> weight_, bias_;
  float epsilon_;
  bool centered_;
  int module_id_;
};

}  // namespace

void activate_rows(ThreadPool& pool, Activation activation, int rows, View x, View out) {
  const int width = out.columns;
  const bool gated = x.columns == 2 * width;
  pool.run_rows(rows, width, [&](int row) {
    const float* from = x[row];
    float* to = out[row];
    for (int i = 0; i < width; i += kLanes) {
      const Vec value = activated(activation, load(from + i, width - i));
      store(to + i, gated ? value * load(from + width + i, width - i) : value, width - i);
    }
  });
}

Op activate(View x, Activation activation, View out) {
  require(x.columns == out.columns || x.columns == 2 * out.columns, "the activation's buffers do not fit");
  return [=](Engine& engine, const Batch& batch) {
    require_room(batch, x);
    require_room(batch, out);
    activate_rows(engine.pool, activation, batch.num_tokens(), x, out);
  };
}

Op gate(Columns gate, Activation activation, Columns x, Columns out) {
  const int width = out.columns;
  require(gate.columns == width && x.columns == width, "the gate's buffers do not fit");
  return [=](Engine& engine, const Batch& batch) {
    require_room(batch, gate, x, out);
    engine.pool.run_rows(batch.num_tokens(), width, [&](int token) {
      for (int i = 0; i < width; i += kLanes) {
        const Vec factor = activated(activation, load(gate[token] + i, width - i));
        store(out[token] + i, factor * load(x[token] + i, width - i), width - i);
      }
    });
  };
}

Op copy_columns(View x, std::vector<ColumnRun> runs, View out) {
  int columns = 0;
  for (const auto& [source, target, width] : runs) {
    require(std::min({source, target, width}) >= 0 && source + width <= x.columns &&
                target + width <= out.columns,
            "a run of columns is outside its buffers");
    columns += width;
  }
  return [=](Engine& engine, const Batch& batch) {
    require_room(batch, x, out);
    engine.pool.run_rows(batch.num_tokens(), columns / 4, [&](int token) {
      for (const auto& [source, target, width] : runs)
        std::copy_n(x[token] + source, width, out[token] + target);
    });
  };
}

Op scale_by_position(Columns x, float beta, int period) {
  require(period > 0, "the period must be positive");
  return [=](Engine& engine, const Batch& batch) {
    require_room(batch, x);
    engine.pool.run_rows(batch.num_tokens(), x.columns / 4, [&](int token) {
      const float factor = 1 + beta * std::log(float(1 + batch.positions[token] / period));
      for (int i = 0; i < x.columns; ++i) x[token][i] *= factor;
    });
  };
}

Op add(View x, std::optional<View> gate, View out, float scale) {
  const int width = out.columns;
  require(x.columns == width && (!gate || gate->columns > 0), "the sum's buffers do not fit");
  return [=](Engine& engine, const Batch& batch) {
    for (View view : {x, out, gate.value_or(out)}) require_room(batch, view);
    engine.pool.run_rows(batch.num_tokens(), width / 4, [&](int token) {
      add_scaled(out[token], x[token], gate ? 1 / (1 + std::exp(-(*gate)[token][0])) : 1, width);
      for (int i = 0; scale != 1 && i < width; ++i) out[token][i] *= scale;
    });
  };
}

Op norm(View residual, std::optional<View> delta, float delta_scale, std::vector<float> weight,
        std::vector<float> bias, float epsilon, bool centered, int module_id, View out) {
  const int width = weight.size();
  require(residual.columns == width && out.columns == width && (!delta || delta->columns == width),
          "the norm's buffers do not fit its weight");
  const Norm norm(weight, bias, epsilon, centered, module_id);
  return [=](Engine& engine, const Batch& batch) {
    for (View view : {residual, out, delta.value_or(out)}) require_room(batch, view);
    norm.require_fit(batch);
    engine.pool.run_rows(batch.num_tokens(), width, [&](int token) {
      if (delta) add_scaled(residual[token], (*delta)[token], delta_scale, width);
      norm.apply(batch.adapter_of(token), residual[token], 0, width, out[token]);
    });
  };
}

Op qk_norm(View x, int first, int width, int head_size, std::vector<float> weight, std::vector<float> bias,
           float epsilon, bool centered, int module_id) {
  const int weights = weight.size();
  require(first >= 0 && first + width <= x.columns && head_size > 0 && width % head_size == 0 &&
              (weights == head_size || weights == width),
          "the norm's heads do not fit its weight");
  const Norm norm(weight, bias, epsilon, centered, module_id);
  return [=](Engine& engine, const Batch& batch) {
    require_room(batch, x);
    norm.require_fit(batch);
    engine.pool.run_rows(batch.num_tokens(), width, [&](int token) {
      for (int column = 0; column < width; column += head_size) {
        float* head = x[token] + first + column;
        norm.apply(batch.adapter_of(token), head, column % weights, head_size, head);
      }
    });
  };
}

}  // namespace graft::GRAFT_VARIANT
