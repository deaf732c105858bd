// The Python face of one variant of the kernels.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "matmul/integer_panel.h"
#include "matmul/quantized_panel.h"
#include "ops/attention.h"
#include "ops/embedding.h"
#include "ops/linear.h"
#include "ops/moe.h"
#include "ops/pointwise.h"
#include "ops/recurrent.h"
#include "ops/sampling.h"

namespace nb = nanobind;

namespace graft::GRAFT_VARIANT {
namespace {

// A tensor as it is: a converted copy would be read or written in vain.
struct Buffer {
  nb::ndarray<float, nb::ndim<2>, nb::device::cpu> array;

  operator Columns() const {
    require(array.shape(1) <= 1 || array.stride(1) == 1, "a buffer's columns must be adjacent");
    return {array.data(), int(array.shape(0)), int(array.shape(1)), size_t(array.stride(0))};
  }
  operator View() const {
    const Columns all = *this;
    require(all.rows <= 1 || !all.columns || all.stride == size_t(all.columns),
            "this kernel takes whole buffers");
    return {all.data, all.rows, all.columns};
  }
};

using Weights = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Numbers = std::vector<float>;
using Released = nb::call_guard<nb::gil_scoped_release>;

Source source_of(const Weights& weights) {
  const auto dtype = weights.dtype();
  const bool is_float = dtype.code == uint8_t(nb::dlpack::dtype_code::Float);
  const bool is_bfloat = dtype.code == uint8_t(nb::dlpack::dtype_code::Bfloat);
  require((is_float && dtype.bits == 32) || ((is_float || is_bfloat) && dtype.bits == 16),
          "weights must be float32, float16 or bfloat16");
  const Type type = is_bfloat ? Type::bfloat16 : dtype.bits == 16 ? Type::float16 : Type::float32;
  return {weights.data(), type, int(weights.shape(0)), int(weights.shape(1))};
}

template <class T>
using Table = nb::ndarray<const T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

// A quantized slice, and the tensors that it keeps alive until it is packed.
struct QuantizedSource {
  Table<uint8_t> codes;
  Table<float> scales;
  // Floats come as their bytes.
  std::optional<Table<uint8_t>> zeros;
  std::optional<Table<float>> mins;
  std::optional<Table<int8_t>> multipliers;
  int inputs;
  std::shared_ptr<Quantization> quantization = std::make_shared<Quantization>();

  QuantizedSource(QuantType code, Table<uint8_t> codes, Table<float> scales,
                  std::optional<Table<uint8_t>> zeros, std::optional<Table<float>> mins,
                  std::optional<Table<int8_t>> multipliers, int inputs, std::vector<int> order,
                  const Numbers& values, bool bfloat16_inputs)
      : codes(codes), scales(scales), zeros(zeros), mins(mins), multipliers(multipliers), inputs(inputs) {
    quantization->code = code, quantization->in_pairs = kHasBf16Dot && bfloat16_inputs;
    const int columns = codes.shape(1) * 8 / quantization->source_bits(), groups = scales.shape(1);
    require(groups > 0 && columns % (32 * groups) == 0 && scales.shape(0) == codes.shape(0) &&
                (zeros ? zeros->size() : 0) == scales.size() * quantization->zero_bytes(),
            "the scales and zeros do not fit the codes");
    require(order.empty()
                ? inputs <= columns
                : int(order.size()) == columns && *std::min_element(order.begin(), order.end()) >= 0,
            "the order does not fit the codes");
    quantization->groups = groups, quantization->group = columns / groups,
    quantization->order = std::move(order);
    require(!quantization->is_integer() || quantization->group == Quantization::kIntegerGroup,
            "integer products have groups of 32");
    require((mins ? mins->size() : 0) == scales.size() * quantization->has_mins() &&
                (multipliers ? multipliers->size() : 0) == 2 * scales.size() * quantization->has_blocks(),
            "the minimums and multipliers do not fit the scales");
    if (quantization->has_blocks()) {
      find_blocks(*quantization, scales.data(), mins ? mins->data() : nullptr, scales.shape(0));
    }
    if (code != QuantType::table && code != QuantType::rough_table) return;
    require(values.size() == 16, "a table has sixteen values");
    set_table(*quantization, std::span(values).first<16>());
  }
};

Source source_of(const QuantizedSource& quantized) {
  return {quantized.codes.data(),
          Type::float32,
          int(quantized.codes.shape(0)),
          quantized.inputs,
          quantized.quantization,
          quantized.scales.data(),
          quantized.zeros ? quantized.zeros->data() : nullptr,
          quantized.mins ? quantized.mins->data() : nullptr,
          quantized.multipliers ? quantized.multipliers->data() : nullptr};
}

std::optional<View> view_of(const std::optional<Buffer>& buffer) {
  return buffer ? std::optional<View>(*buffer) : std::nullopt;
}

// Kernels in order, and the buffers that they keep alive.
struct Program {
  std::vector<Op> ops;
  std::vector<std::optional<Buffer>> buffers;
};

using SliceArguments = std::optional<std::tuple<Weights, int, float, Numbers, Numbers>>;
using LoraArguments = std::tuple<int, Weights, std::vector<SliceArguments>>;

using RowsArguments = std::optional<std::pair<std::vector<int>, Weights>>;

std::optional<TokenRows<Source>> rows_of(const RowsArguments& table) {
  return table ? std::optional(TokenRows<Source>{table->first, source_of(table->second)}) : std::nullopt;
}

void make_adapter(Adapter* self, const std::vector<LoraArguments>& arguments, const RowsArguments& embedding,
                  const RowsArguments& head, int threads) {
  AdapterParts<Source> parts{{}, rows_of(embedding), rows_of(head)};
  for (const auto& [module_id, a, slices] : arguments) {
    auto& lora = parts.loras[module_id] = {source_of(a), {}};
    for (const SliceArguments& slice : slices) {
      auto& expansion = lora.slices.emplace_back();
      if (!slice) continue;
      const auto& [b, first_rank, scale, gain, shift] = *slice;
      expansion = Expansion<Source>{source_of(b), first_rank, scale, gain, shift};
    }
  }
  nb::gil_scoped_release released;
  new (self) Adapter(parts, threads);
}

// Holds the adapters that its rows point to.
struct OwningBatch : Batch {
  nb::list adapters;
};

// From a ForwardBatch.
void make_batch(OwningBatch* self, nb::handle from) {
  const auto ints = [&](const char* field) { return nb::cast<std::vector<int>>(from.attr(field)); };
  OwningBatch batch;
  batch.adapters.extend(from.attr("adapters"));
  batch.token_ids = ints("token_ids"), batch.positions = ints("positions");
  const auto bounds = ints("query_start_loc"), seq_lens = ints("seq_lens"), prompt_lens = ints("prompt_lens"),
             adapter_indices = ints("adapter_indices"), state_slots = ints("state_slots");
  auto block_tables = nb::cast<std::vector<decltype(Row::block_tables)>>(from.attr("block_tables"));
  const auto adapters = nb::cast<std::vector<const Adapter*>>(batch.adapters);
  const size_t rows = seq_lens.size();
  require(bounds.size() == rows + 1 && prompt_lens.size() == rows && adapter_indices.size() == rows &&
              block_tables.size() == rows && state_slots.size() == rows &&
              batch.positions.size() == batch.token_ids.size() && bounds[0] == 0 &&
              bounds[rows] == batch.num_tokens() && std::is_sorted(bounds.begin(), bounds.end()),
          "the batch's fields do not fit each other");

  batch.rows.reserve(rows);
  for (size_t row = 0; row < rows; ++row) {
    const int first = bounds[row], end = bounds[row + 1], start = seq_lens[row] - (end - first);
    for (int token = first; token < end; ++token) {
      require(start >= 0 && batch.positions[token] == start + token - first, "a position is outside its row");
      batch.row_indices.push_back(row);
    }
    const Adapter* adapter = adapter_indices[row] < 0 ? nullptr : adapters.at(adapter_indices[row]);
    batch.rows.push_back(
        {first, end - first, start, std::move(block_tables[row]), adapter, prompt_lens[row]});
    if (row == 0 || state_slots[row] != state_slots[row - 1])
      batch.sequences.push_back({first, 0, start, state_slots[row]});
    batch.sequences.back().length += end - first;
    if (!adapter) continue;
    if (batch.spans.empty() || batch.spans.back().adapter != adapter || batch.spans.back().end != first) {
      batch.spans.push_back({first, first, adapter});
    }
    batch.spans.back().end = end;
  }
  new (self) OwningBatch(std::move(batch));
}

void bind_data(nb::module_& module) {
  nb::enum_<Type>(module, "Type")
      .value("float32", Type::float32)
      .value("float16", Type::float16)
      .value("bfloat16", Type::bfloat16)
      .value("float8", Type::float8);
  nb::enum_<QuantType>(module, "QuantType")
      .value("int4", QuantType::int4)
      .value("int8", QuantType::int8)
      .value("fp8", QuantType::fp8)
      .value("table", QuantType::table)
      .value("rough_table", QuantType::rough_table)
      .value("hqq4", QuantType::hqq4)
      .value("hqq3", QuantType::hqq3)
      .value("hqq2", QuantType::hqq2)
      .value("q8", QuantType::q8)
      .value("q4", QuantType::q4)
      .value("q4k", QuantType::q4k)
      .value("q5k", QuantType::q5k)
      .value("q6k", QuantType::q6k);
  nb::class_<QuantizedSource>(module, "QuantizedSource")
      .def(nb::init<QuantType, Table<uint8_t>, Table<float>, std::optional<Table<uint8_t>>,
                    std::optional<Table<float>>, std::optional<Table<int8_t>>, int, std::vector<int>, Numbers,
                    bool>());
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu)
      .value("relu2", Activation::relu2)
      .value("sigmoid", Activation::sigmoid)
      .value("identity", Activation::identity);
  nb::class_<RoutingConfig>(module, "RoutingConfig")
      .def(nb::init<int, bool, bool, Numbers, int, int, Numbers>());
  nb::class_<ScanConfig>(module, "ScanConfig")
      .def(nb::init<std::vector<int>, int, int, Numbers, Numbers, std::pair<float, float>>());
  nb::class_<Engine>(module, "Engine").def(nb::init<int, bool>());
  nb::class_<Buffer>(module, "Buffer").def(nb::init<decltype(Buffer::array)>(), nb::arg().noconvert());
  nb::class_<KvCache>(module, "Cache")
      .def(nb::init<Type, int, int, int>())
      .def("view", &KvCache::view, nb::arg(), nb::arg().none())
      .def("set_scales", &KvCache::set_scales)
      .def_prop_ro("nbytes", &KvCache::bytes);
  nb::class_<Adapter>(module, "Adapter").def("__init__", make_adapter).def_prop_ro("nbytes", &Adapter::bytes);
  nb::class_<OwningBatch>(module, "Batch")
      .def("__init__", make_batch)
      .def_prop_ro("num_tokens", [](const OwningBatch& batch) { return batch.num_tokens(); });
  nb::class_<Linear>(module, "Linear")
      .def("__init__",
           [](Linear* self, Engine& engine, const std::vector<std::variant<QuantizedSource, Weights>>& slices,
              Numbers bias, int module_id) {
             std::vector<Source> sources;
             for (const auto& slice : slices) {
               sources.push_back(std::visit([](const auto& each) { return source_of(each); }, slice));
             }
             new (self) Linear(engine.pool, engine.weights, sources, std::move(bias), module_id);
           })
      .def_prop_ro("nbytes", &Linear::bytes);
}

void bind_programs(nb::module_& module) {
  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def("extend",
           [](Program& self, const Program& other) {
             self.ops.insert(self.ops.end(), other.ops.begin(), other.ops.end());
             self.buffers.insert(self.buffers.end(), other.buffers.begin(), other.buffers.end());
           })
      .def(
          "run",
          [](const Program& self, Engine& engine, const OwningBatch& batch) {
            for (const Op& op : self.ops) op(engine, batch);
          },
          Released());

  module.def("embed", [](std::shared_ptr<Linear> table, int first, std::optional<int> module_id,
                         bool by_position, float scale, Buffer out) {
    return Program{{embed(table, first, module_id, by_position, scale, out)}, {out}};
  });
  module.def("norm", [](Buffer residual, std::optional<Buffer> delta, float delta_scale, Numbers weight,
                        Numbers bias, float epsilon, bool centered, int module_id, Buffer out) {
    return Program{
        {norm(residual, view_of(delta), delta_scale, weight, bias, epsilon, centered, module_id, out)},
        {residual, delta, out}};
  });
  module.def("qk_norm", [](Buffer x, int first, int width, int head_size, Numbers weight, Numbers bias,
                           float epsilon, bool centered, int module_id) {
    return Program{{qk_norm(x, first, width, head_size, weight, bias, epsilon, centered, module_id)}, {x}};
  });
  module.def("add", [](Buffer x, std::optional<Buffer> gate, Buffer out, float scale) {
    return Program{{add(x, view_of(gate), out, scale)}, {x, gate, out}};
  });
  module.def("gate", [](Buffer gates, Activation activation, Buffer x, Buffer out) {
    return Program{{gate(gates, activation, x, out)}, {gates, x, out}};
  });
  module.def("copy_columns", [](Buffer x, std::vector<ColumnRun> runs, Buffer out) {
    return Program{{copy_columns(x, runs, out)}, {x, out}};
  });
  module.def("scale_by_position", [](Buffer x, float beta, int period) {
    return Program{{scale_by_position(x, beta, period)}, {x}};
  });
  module.def("rope", [](Buffer queries, Buffer cos_sin, int head_size) {
    return Program{{rope(queries, cos_sin, head_size)}, {queries, cos_sin}};
  });
  module.def("linear_per_head", [](Buffer x, Linears weights, Buffer out) {
    return Program{{linear_per_head(x, weights, out)}, {x, out}};
  });
  module.def("rope_cos_sin", [](Buffer inv_freq, float attention_scaling, Buffer out) {
    return Program{{rope_cos_sin(inv_freq, attention_scaling, out)}, {inv_freq, out}};
  });
  module.def("linear", [](Buffer x, std::shared_ptr<Linear> weight, Buffer out) {
    return Program{{linear(x, weight, out)}, {x, out}};
  });
  module.def("activate", [](Buffer x, Activation activation, Buffer out) {
    return Program{{activate(x, activation, out)}, {x, out}};
  });
  module.def("rope_and_cache",
             [](Buffer qkv, std::optional<Buffer> cos_sin, std::shared_ptr<KvCache> cache, bool interleaved) {
               return Program{{rope_and_cache(qkv, view_of(cos_sin), cache, interleaved)}, {qkv, cos_sin}};
             });
  module.def(
      "attention", [](Buffer qkv, std::shared_ptr<KvCache> cache, std::vector<int> head_bounds, float scale,
                      int window, bool causal, float soft_cap, Numbers sinks, Buffer out) {
        return Program{{attention(qkv, cache, head_bounds, scale, window, causal, soft_cap, sinks, out)},
                       {qkv, out}};
      });
  module.def("fused_moe", [](Buffer x, Buffer scores, RoutingConfig config, Linears gate_up, Linears down,
                             ExpertActivation activation, Buffer out) {
    return Program{{fused_moe(x, scores, config, gate_up, down, activation, out)}, {x, scores, out}};
  });
  module.def("causal_conv1d",
             [](Buffer x, Numbers taps, Numbers bias, Activation activation, Buffer states, Buffer out) {
               return Program{{causal_conv1d(x, taps, bias, activation, states, out)}, {x, states, out}};
             });
  module.def("gated_delta_rule", [](Buffer qkv, Buffer dt, Buffer beta, ScanConfig config, Buffer states,
                                    Buffer out) {
    return Program{{gated_delta_rule(qkv, dt, beta, config, states, out)}, {qkv, dt, beta, states, out}};
  });
  module.def("mamba2_scan",
             [](Buffer qkv, Buffer dt, Numbers skip, ScanConfig config, Buffer states, Buffer out) {
               return Program{{mamba2_scan(qkv, dt, skip, config, states, out)}, {qkv, dt, states, out}};
             });
}

std::span<float> row_of(View logits, int row) { return {logits[row], size_t(logits.columns)}; }

void bind_sampling(nb::module_& module) {
  module.def(
      "overwrite_logits",
      [](Engine& engine, const Buffer& x, const Adapter& adapter, const Buffer& logits) {
        if (adapter.head) overwrite_logits(engine, x, *adapter.head, logits);
      },
      Released());
  using LogitsFilter = std::tuple<int, float, int, float, float, float>;
  module.def(
      "filter_logits",
      [](Engine& engine, const Buffer& buffer, const std::vector<LogitsFilter>& rows) {
        const View logits = buffer;
        for (const LogitsFilter& row : rows)
          require(get<0>(row) >= 0 && get<0>(row) < logits.rows, "no such row");
        engine.pool.run(rows.size(), [&](int index) {
          const auto [row, temperature, top_k, top_p, min_p, typical_p] = rows[index];
          filter_logits(row_of(logits, row), temperature, top_k, top_p, min_p, typical_p);
        });
      },
      Released());
  module.def(
      "sample",
      [](Engine& engine, const Buffer& buffer, const std::vector<double>& quantiles) {
        const View logits = buffer;
        require(int(quantiles.size()) <= logits.rows, "more quantiles than rows");
        std::vector<std::tuple<int, float, double>> samples(quantiles.size());
        engine.pool.run(samples.size(), [&](int row) {
          const Sample sampled = sample(row_of(logits, row), quantiles[row]);
          samples[row] = {sampled.token, logits[row][sampled.token], sampled.logsumexp};
        });
        return samples;
      },
      Released());
}

}  // namespace
}  // namespace graft::GRAFT_VARIANT

// NB_MODULE pastes its argument, so the name is expanded one level up.
#define GRAFT_DEFINE_MODULE(name, variable) NB_MODULE(name, variable)

GRAFT_DEFINE_MODULE(GRAFT_MODULE, module) {
  // A shard exits without unloading its model.
  nb::set_leak_warnings(false);
  graft::GRAFT_VARIANT::bind_data(module);
  graft::GRAFT_VARIANT::bind_programs(module);
  graft::GRAFT_VARIANT::bind_sampling(module);
}
