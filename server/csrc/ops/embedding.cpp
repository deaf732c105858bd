#include "ops/embedding.h"

#include "ops/linear.h"

namespace graft::GRAFT_VARIANT {
namespace {

void require_fit(const Adapter& adapter, int module_id, const Matrix& table) {
  const auto* lora = adapter.find(module_id);
  require((!adapter.embedding || adapter.embedding->rows.inputs == table.inputs) &&
              (!lora || (lora->a.outputs == table.outputs && lora->slices.size() == 1 && lora->slices[0] &&
                         lora->slices[0]->b.outputs == table.inputs && lora->slices[0]->first_rank == 0 &&
                         lora->slices[0]->b.inputs == lora->a.inputs)),
          "an adapter does not fit the embedding");
}

bool read_own_row(const Adapter* adapter, int id, float* to) {
  if (!adapter || !adapter->embedding) return false;
  const std::vector<int>& ids = adapter->embedding->ids;
  const auto found = std::lower_bound(ids.begin(), ids.end(), id);
  if (found == ids.end() || *found != id) return false;
  adapter->embedding->rows.read_row(found - ids.begin(), to);
  return true;
}

void add_lora(const LoraWeights<Matrix>& lora, int entry, View out) {
  std::vector<float> shrunk(lora.a.inputs);
  lora.a.read_row(entry, shrunk.data());
  const Expansion<Matrix>& expansion = *lora.slices[0];
  for (int panel = 0; panel < expansion.b.panels(); ++panel) {
    expand({shrunk.data(), 1, lora.a.inputs}, nullptr, expansion, panel, out, panel * Matrix::kPanel);
  }
}

}  // namespace

Op embed(std::shared_ptr<Linear> table, int first, std::optional<int> module_id, bool by_position,
         float scale, View out) {
  require(table->slices.size() == 1 && table->inputs() == out.columns, "the buffer does not fit the table");
  const auto& quantization = table->slices[0].quantization;
  require(!quantization || (quantization->is_integer() && quantization->order.empty()),
          "a table can be quantized only for integer products");
  return [=](Engine& engine, const Batch& batch) {
    require_room(batch, out);
    const Matrix& entries = table->slices[0];
    for (const AdapterSpan& span : batch.spans) {
      if (module_id) require_fit(*span.adapter, *module_id, entries);
    }
    engine.pool.run_rows(batch.num_tokens(), out.columns, [&](int token) {
      const Adapter* adapter = module_id ? batch.adapter_of(token) : nullptr;
      const int id = (by_position ? batch.positions : batch.token_ids)[token], entry = id - first;
      if (!read_own_row(adapter, id, out[token])) {
        std::fill_n(out[token], out.columns, 0.0f);
        if (entry < 0 || entry >= entries.outputs) return;
        entries.read_row(entry, out[token]);
        const auto* lora = adapter ? adapter->find(*module_id) : nullptr;
        if (lora) add_lora(*lora, entry, out.slice(token, token + 1));
      }
      for (int i = 0; i < out.columns; ++i) out[token][i] *= scale;
    });
  };
}

}  // namespace graft::GRAFT_VARIANT
