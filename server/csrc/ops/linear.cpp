#include "ops/linear.h"

#include "matmul/quantized_panel.h"
#include "matmul/widened_panel.h"

namespace graft::GRAFT_VARIANT {
namespace {

// Rows that meet each panel together: enough to pay for fetching it, few enough to stay in L2.
constexpr int kBlockRows = kHasBf16Dot ? 192 : 96;
static_assert(kBlockRows <= kMostWidenedRows && kBlockRows % kTileRows == 0);
// Fewer, since a shrink has few panels to share among the threads.
constexpr int kShrinkRows = 48;

struct SpanLora {
  int begin, end;
  const LoraWeights<Matrix>* lora;
};

struct ShrinkTask {
  int begin, end;
  const Matrix* a;
  int panel;
};

struct PanelTask {
  const Linear* weight;
  int begin, end;
  int slice, panel, column;
  std::span<const SpanLora> loras;
  // Where its rows are staged, if the slice is quantized.
  size_t staged;
};

struct StageTask {
  const Matrix* matrix;
  int row;
  size_t place;
};

template <class Body>
void for_each_block(int begin, int end, int most, Body body) {
  const int size = round_up(ceil_div(end - begin, std::max(1, ceil_div(end - begin, most))), kTileRows);
  for (; begin < end; begin += size) body(begin, std::min(end, begin + size));
}

void require_fit(const LoraWeights<Matrix>& lora, const Linear& weight) {
  bool fits = lora.a.inputs == weight.inputs() && lora.slices.size() == weight.slices.size();
  for (size_t i = 0; fits && i < weight.slices.size(); ++i) {
    const auto& slice = lora.slices[i];
    fits = !slice || (slice->b.outputs == weight.slices[i].outputs && slice->first_rank >= 0 &&
                      slice->first_rank + slice->b.inputs <= lora.a.outputs);
  }
  require(fits, "an adapter does not fit its projection");
}

struct Schedule {
  std::vector<SpanLora> loras;
  std::vector<ShrinkTask> shrinks;
  std::vector<PanelTask> panels;
  std::vector<StageTask> stagings;
  size_t staged_numbers = 0;
  int max_rank = 0;

  explicit Schedule(std::span<const Group> groups) {
    size_t spans = 0;
    for (const Group& group : groups) spans += group.spans.size();
    loras.reserve(spans);  // Tasks point into it.
    for (const Group& group : groups) {
      const size_t first = loras.size();
      for (const AdapterSpan& span : group.spans) add_span(span, *group.weight);
      add_panels(group, std::span(loras).subspan(first));
    }
  }

  void add_span(const AdapterSpan& span, const Linear& weight) {
    const LoraWeights<Matrix>* lora = span.adapter->find(weight.module_id);
    if (!lora) return;
    require_fit(*lora, weight);
    loras.push_back({span.begin, span.end, lora});
    max_rank = std::max(max_rank, lora->a.outputs);
    for_each_block(span.begin, span.end, kShrinkRows, [&](int begin, int end) {
      for (int panel = 0; panel < lora->a.panels(); ++panel) shrinks.push_back({begin, end, &lora->a, panel});
    });
  }

  void add_panels(const Group& group, std::span<const SpanLora> group_loras) {
    for_each_block(group.begin, group.end, kBlockRows, [&](int begin, int end) {
      int slice = 0, column = 0;
      size_t staged = 0;
      const Quantization* last = nullptr;
      for (const Matrix& matrix : group.weight->slices) {
        // Slices that are quantized alike share their staged rows.
        if (matrix.quantization && !(last && last->stages_like(*matrix.quantization))) {
          staged = staged_numbers, last = matrix.quantization.get();
          for (int row = begin; row < end; ++row, staged_numbers += last->staged_width()) {
            stagings.push_back({&matrix, row, staged_numbers});
          }
        }
        for (int panel = 0; panel < matrix.panels(); ++panel) {
          panels.push_back({group.weight, begin, end, slice, panel, column, group_loras, staged});
          column += matrix.panel_outputs(panel);
        }
        ++slice;
      }
    });
  }
};

// As many as fit.
std::span<const std::byte*> list_expansion_lines(const PanelTask& task, std::span<const std::byte*> lines) {
  size_t count = 0;
  for (const SpanLora& span : task.loras) {
    const auto& expansion = span.lora->slices[task.slice];
    if (span.begin >= task.end || span.end <= task.begin || !expansion) continue;
    const Matrix& b = expansion->b;
    const std::byte* const first = b.panel(task.panel);
    const size_t own = std::min(lines.size() - count, b.panel_bytes(task.panel) / kCacheLine);
    for (size_t i = 0; i < own; ++i) lines[count + i] = first + i * kCacheLine;
    count += own;
  }
  return lines.first(count);
}

const BFloat16* round_inputs(Engine& engine, int rows, View x) {
  const int padded = round_up(x.columns, 2);
  BFloat16* rounded = engine.rounded.take(size_t(rows) * padded);
  engine.pool.run_rows(rows, x.columns / 4, [&](int row) {
    for (int i = 0; i < padded; i += kLanes) {
      store(rounded + size_t(row) * padded + i, load(x[row] + i, x.columns - i), padded - i);
    }
  });
  return rounded;
}

}  // namespace

void expand(View shrunk, const BFloat16* rounded, const Expansion<Matrix>& expansion, int panel, View out,
            int column) {
  // The last pair of an odd rank would take in a number that is not this slice's.
  const bool in_pairs = rounded && expansion.b.inputs % 2 == 0;
  const PanelMatmul lora{shrunk.data + expansion.first_rank,
                         in_pairs ? rounded + expansion.first_rank : nullptr,
                         size_t(shrunk.columns),
                         out.rows,
                         out.data + column,
                         size_t(out.columns),
                         nullptr,
                         expansion.scale};
  matmul_panel(lora, expansion.b, panel);
  if (expansion.gain.empty()) return;
  const float* gain = &expansion.gain[panel * Matrix::kPanel];
  const float* shift = &expansion.shift[panel * Matrix::kPanel];
  const int outputs = expansion.b.panel_outputs(panel);
  for (int row = 0; row < out.rows; ++row) {
    float* own = out[row] + column;
    for (int i = 0; i < outputs; ++i) own[i] = gain[i] * own[i] + shift[i];
  }
}

void matmul(Engine& engine, std::span<const Group> groups, int rows, View x, View out) {
  const Schedule schedule(groups);
  const BFloat16* rounded = kHasBf16Dot && engine.bfloat16_inputs ? round_inputs(engine, rows, x) : nullptr;
  const auto job_for = [&](int begin, int end, View to, int column) {
    const BFloat16* pairs = rounded ? rounded + size_t(begin) * round_up(x.columns, 2) : nullptr;
    return PanelMatmul{x[begin],          pairs, size_t(x.columns), end - begin, to[begin] + column,
                       size_t(to.columns)};
  };

  const int ranks = round_up(schedule.max_rank, kStrip);
  const View shrunk{engine.shrunk.take(size_t(rows) * ranks), rows, ranks};
  BFloat16* const rounded_shrunk = rounded ? engine.rounded_shrunk.take(size_t(rows) * ranks) : nullptr;
  engine.pool.run(schedule.shrinks.size(), [&](int index) {
    const ShrinkTask& task = schedule.shrinks[index];
    const int first = task.panel * Matrix::kPanel, end = first + task.a->panel_width(task.panel);
    matmul_panel(job_for(task.begin, task.end, shrunk, first), *task.a, task.panel);
    for (int row = task.begin; rounded && row < task.end; ++row) {
      for (int i = first; i < end; i += kLanes)
        store(rounded_shrunk + size_t(row) * ranks + i, load(shrunk[row] + i));
    }
  });

  float* const staged = engine.staged.take(schedule.staged_numbers);
  engine.pool.run_rows(schedule.stagings.size(), x.columns / 4, [&](int index) {
    const StageTask& task = schedule.stagings[index];
    stage_row(*task.matrix, x[task.row], staged + task.place);
  });

  // Weights lie in the order of their use.
  const Matrix& last = groups.back().weight->slices.back();
  engine.pool.fetch_when_idle(last.data + last.bytes());
  engine.pool.run(schedule.panels.size(), [&](int index) {
    const PanelTask& task = schedule.panels[index];
    PanelMatmul base = job_for(task.begin, task.end, out, task.column);
    // Only a matmul in pairs is so quick that reading its adapters takes a large part of the time.
    const std::byte* lines[1024];
    if (rounded && base.rows > kTileRows / 2) base.prefetch_lines = list_expansion_lines(task, lines);
    if (!task.weight->bias.empty()) base.bias = task.weight->bias.data() + task.column;
    if (const Matrix& matrix = task.weight->slices[task.slice]; matrix.quantization) {
      base.x = staged + task.staged;
      base.x_stride = matrix.quantization->staged_width();
      matmul_quantized_panel(base, matrix, task.panel);
    } else {
      matmul_panel(base, matrix, task.panel);
    }

    // The LoRAs are added while the panel's outputs are still in the cache.
    for (const SpanLora& span : task.loras) {
      const int begin = std::max(span.begin, task.begin), end = std::min(span.end, task.end);
      const auto& expansion = span.lora->slices[task.slice];
      if (begin >= end || !expansion) continue;
      expand(shrunk.slice(begin, end), rounded ? rounded_shrunk + size_t(begin) * ranks : nullptr, *expansion,
             task.panel, out.slice(begin, end), task.column);
    }
  });
}

void overwrite_logits(Engine& engine, View x, const TokenRows<Matrix>& head, View logits) {
  require(x.columns == head.rows.inputs && x.rows == logits.rows &&
              (head.ids.empty() || (head.ids.front() >= 0 && head.ids.back() < logits.columns)),
          "the head rows do not fit the buffers");
  engine.pool.run(head.rows.panels(), [&](int panel) {
    float own[kBlockRows][Matrix::kPanel];
    for_each_block(0, x.rows, kBlockRows, [&](int begin, int end) {
      matmul_panel({x[begin], nullptr, size_t(x.columns), end - begin, own[0], Matrix::kPanel}, head.rows,
                   panel);
      for (int row = begin; row < end; ++row) {
        for (int i = 0; i < head.rows.panel_outputs(panel); ++i) {
          logits[row][head.ids[panel * Matrix::kPanel + i]] = own[row - begin][i];
        }
      }
    });
  });
}

Op linear(View x, std::shared_ptr<Linear> weight, View out) {
  require(x.columns == weight->inputs() && out.columns == weight->outputs,
          "the buffers do not fit the weight");
  return [=](Engine& engine, const Batch& batch) {
    require_room(batch, x);
    require_room(batch, out);
    const Group all{weight.get(), 0, batch.num_tokens(), batch.spans};
    matmul(engine, {&all, 1}, batch.num_tokens(), x, out);
  };
}

}  // namespace graft::GRAFT_VARIANT
