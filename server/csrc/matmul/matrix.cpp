#include "matmul/matrix.h"

#include <map>
#include <stdexcept>

#include "matmul/integer_panel.h"
#include "matmul/quantized_panel.h"

namespace graft::GRAFT_VARIANT {
namespace {

size_t packed_bytes(const Source& source) {
  return Matrix{nullptr, source.type, source.outputs, source.inputs, source.quantization}.bytes();
}

size_t packed_bytes(const std::vector<Source>& sources) {
  size_t bytes = 0;
  for (const Source& source : sources) bytes += packed_bytes(source);
  return bytes;
}

size_t packed_bytes(const AdapterParts<Source>& sources) {
  size_t bytes = 0;
  for (const auto* table : {&sources.embedding, &sources.head})
    bytes += *table ? packed_bytes((*table)->rows) : 0;
  for (const auto& [module_id, lora] : sources.loras) {
    bytes += packed_bytes(lora.a);
    for (const auto& slice : lora.slices) bytes += slice ? packed_bytes(slice->b) : 0;
  }
  return bytes;
}

Matrix place(const Source& source, std::byte*& free) {
  const Matrix matrix{free, source.type, source.outputs, source.inputs, source.quantization};
  free += matrix.bytes();
  return matrix;
}

template <class T>
size_t place_in_panel(int output, int input, int width) {
  if constexpr (std::is_same_v<T, BFloat16>) return (size_t(input / 2) * width + output) * 2 + input % 2;
  return size_t(input) * width + output;
}

// Moves `Run` consecutive inputs at a time, which the panel must keep together.
template <class T, int Run>
void transpose(const T* from, T* to, int outputs, int inputs, int width) {
  for (int input = 0; input < inputs; input += Run) {
    T* line = to + place_in_panel<T>(0, input, width);
    const size_t step = place_in_panel<T>(1, 0, width);
    for (int output = 0; output < outputs; ++output) {
      std::memcpy(line + output * step, from + size_t(output) * inputs + input, Run * sizeof(T));
    }
  }
}

void pack_panel(const Source& source, const Matrix& matrix, int panel) {
  if (source.quantization) return pack_quantized_panel(source, matrix, panel);
  with_type(source.type, [&]<class T>() {
    const int inputs = source.inputs, outputs = matrix.panel_outputs(panel),
              width = matrix.panel_width(panel);
    const T* from = static_cast<const T*>(source.data) + size_t(panel) * Matrix::kPanel * inputs;
    T* to = reinterpret_cast<T*>(matrix.panel(panel));
    const bool in_pairs = std::is_same_v<T, BFloat16> && inputs % 2 == 0;
    // A strip at a time: 64 rows of a matrix whose width is a power of two would evict each other.
    for (int first = 0; first < outputs; first += kStrip) {
      (in_pairs ? transpose<T, 2> : transpose<T, 1>)(from + size_t(first) * inputs,
                                                     to + place_in_panel<T>(first, 0, width),
                                                     std::min(kStrip, outputs - first), inputs, width);
    }
  });
}

// Lays out matrices one after another, and then packs them all.
class Packer {
 public:
  explicit Packer(std::byte* free) : free_(free) {}

  Matrix add(const Source& source) { return jobs_.emplace_back(&source, place(source, free_)).second; }

  // On threads of its own, since the engine's pool belongs to the step.
  void run(int threads) const {
    ThreadPool(threads).run(jobs_.size(), [&](int index) {
      const auto& [source, matrix] = jobs_[index];
      for (int panel = 0; panel < matrix.panels(); ++panel) pack_panel(*source, matrix, panel);
    });
  }

 private:
  std::byte* free_;
  std::vector<std::pair<const Source*, Matrix>> jobs_;
};

std::optional<TokenRows<Matrix>> add_rows(const std::optional<TokenRows<Source>>& table, Packer& packer) {
  if (!table) return {};
  if (int(table->ids.size()) != table->rows.outputs ||
      !std::is_sorted(table->ids.begin(), table->ids.end())) {
    throw std::invalid_argument("token rows need one ascending id each");
  }
  return TokenRows<Matrix>{table->ids, packer.add(table->rows)};
}

}  // namespace

void Matrix::read_row(int output, float* to) const {
  if (quantization) return read_integer_row(*this, output, to);
  with_type(type, [&]<class T>() {
    const T* from = reinterpret_cast<const T*>(panel(output / kPanel));
    const int width = panel_width(output / kPanel);
    for (int first = 0; first < inputs; first += kLanes) {
      T lanes[kLanes] = {};
      for (int i = 0; i < std::min(kLanes, inputs - first); ++i) {
        lanes[i] = from[place_in_panel<T>(output % kPanel, first + i, width)];
      }
      store(to + first, load(lanes), inputs - first);
    }
  });
}

Linear::Linear(ThreadPool& pool, Arena& arena, const std::vector<Source>& sources, std::vector<float> bias,
               int module_id)
    : bias(std::move(bias)),
      module_id(module_id),
      bytes_(packed_bytes(sources)),
      memory_(arena.take(bytes_)) {
  if (sources.empty()) throw std::invalid_argument("a projection needs at least one slice");
  std::byte* free = memory_.get();
  for (const Source& source : sources) {
    if (source.inputs != sources[0].inputs) throw std::invalid_argument("the slices' inputs differ");
    const Matrix& matrix = slices.emplace_back(place(source, free));
    pool.run(matrix.panels(), [&](int panel) { pack_panel(source, matrix, panel); });
    outputs += source.outputs;
  }
  if (!this->bias.empty() && int(this->bias.size()) != outputs) {
    throw std::invalid_argument("the bias does not fit the outputs");
  }
}

Adapter::Adapter(const AdapterParts<Source>& sources, int threads) : pages_(packed_bytes(sources)) {
  Packer packer(pages_.data());
  embedding = add_rows(sources.embedding, packer);
  head = add_rows(sources.head, packer);
  // In the order of the modules, which is nearly the order in which a step reads them.
  std::map<int, const LoraWeights<Source>*> in_order;
  for (const auto& [module_id, source] : sources.loras) in_order[module_id] = &source;
  for (const auto& [module_id, next] : in_order) {
    const LoraWeights<Source>& source = *next;
    LoraWeights<Matrix>& lora = loras[module_id];
    lora.a = packer.add(source.a);
    for (const auto& slice : source.slices) {
      auto& packed = lora.slices.emplace_back();
      if (!slice) continue;
      if (slice->gain.size() != slice->shift.size() ||
          (!slice->gain.empty() && int(slice->gain.size()) != slice->b.outputs)) {
        throw std::invalid_argument("the gain and shift do not fit B");
      }
      packed =
          Expansion<Matrix>{packer.add(slice->b), slice->first_rank, slice->scale, slice->gain, slice->shift};
      vector_bytes_ += 2 * slice->gain.size() * sizeof(float);
    }
  }
  packer.run(threads);
}

}  // namespace graft::GRAFT_VARIANT
