// One quantized matmul without Python, so that it can run under an emulator. test_arm.py writes its input.
#include <cstdio>

#include "matmul/integer_panel.h"
#include "ops/linear.h"

using namespace graft::GRAFT_VARIANT;

// Each array comes after its size in bytes.
template <class T>
std::vector<T> read_array() {
  int64_t bytes = 0;
  require(std::fread(&bytes, sizeof bytes, 1, stdin) == 1, "an array is missing");
  std::vector<T> array(bytes / sizeof(T));
  require(std::fread(array.data(), sizeof(T), array.size(), stdin) == array.size(), "an array is cut off");
  return array;
}

int main() {
  const auto header = read_array<int>();
  const int outputs = header[1], inputs = header[2], rows = header[3];
  const auto codes = read_array<uint8_t>();
  const auto scales = read_array<float>(), mins = read_array<float>();
  const auto multipliers = read_array<int8_t>();
  auto x = read_array<float>();

  const auto quantization = std::make_shared<Quantization>();
  quantization->code = QuantType(int(QuantType::q8) + header[0]);
  quantization->groups = scales.size() / outputs, quantization->group = Quantization::kIntegerGroup;
  if (quantization->has_blocks()) {
    find_blocks(*quantization, scales.data(), mins.empty() ? nullptr : mins.data(), outputs);
  }
  const Source source{codes.data(), Type::float32, outputs,           inputs, quantization, scales.data(),
                      nullptr,      mins.data(),   multipliers.data()};
  Engine engine(2, true);
  const Linear weight(engine.pool, engine.weights, {source}, {}, 0);
  std::vector<float> out(size_t(rows) * outputs);
  const Group all{&weight, 0, rows, {}};
  matmul(engine, {&all, 1}, rows, {x.data(), rows, inputs}, {out.data(), rows, outputs});
  std::fwrite(out.data(), sizeof(float), out.size(), stdout);
}
