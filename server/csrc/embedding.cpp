#include "embedding.h"

#include "product.h"

namespace graft::GRAFT_VARIANT {
namespace {

void require_fit(const Adapter& adapter, int site, const Matrix& table) {
  const auto* update = adapter.find(site);
  require((!adapter.embedding || adapter.embedding->rows.inputs == table.inputs) &&
              (!update ||
               (update->a.outputs == table.outputs && update->slices.size() == 1 && update->slices[0] &&
                update->slices[0]->b.outputs == table.inputs && update->slices[0]->first_rank == 0 &&
                update->slices[0]->b.inputs == update->a.inputs)),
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

void add_update(const Update<Matrix>& update, int entry, View out) {
  std::vector<float> shrunk(update.a.inputs);
  update.a.read_row(entry, shrunk.data());
  const Expansion<Matrix>& expansion = *update.slices[0];
  for (int panel = 0; panel < expansion.b.panels(); ++panel) {
    expand({shrunk.data(), 1, update.a.inputs}, nullptr, expansion, panel, out, panel * Matrix::kPanel);
  }
}

}  // namespace

Op embed(std::shared_ptr<Linear> table, int first, std::optional<int> site, float scale, View out) {
  require(table->slices.size() == 1 && table->inputs() == out.columns, "the buffer does not fit the table");
  require(!table->slices[0].coding, "a table cannot be quantized");
  return [=](Engine& engine, const Batch& batch) {
    require_room(batch, out);
    const Matrix& entries = table->slices[0];
    for (const Span& span : batch.spans) {
      if (site) require_fit(*span.adapter, *site, entries);
    }
    engine.pool.run_rows(batch.tokens(), out.columns, [&](int token) {
      const Adapter* adapter = site ? batch.adapter_of(token) : nullptr;
      const int id = (site ? batch.ids : batch.positions)[token], entry = id - first;
      if (!read_own_row(adapter, id, out[token])) {
        std::fill_n(out[token], out.columns, 0.0f);
        if (entry < 0 || entry >= entries.outputs) return;
        entries.read_row(entry, out[token]);
        const auto* update = adapter ? adapter->find(*site) : nullptr;
        if (update) add_update(*update, entry, out.slice(token, token + 1));
      }
      for (int i = 0; i < out.columns; ++i) out[token][i] *= scale;
    });
  };
}

}  // namespace graft::GRAFT_VARIANT
