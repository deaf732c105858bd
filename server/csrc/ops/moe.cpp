#include "ops/moe.h"

#include <cmath>

#include "ops/linear.h"

namespace graft::GRAFT_VARIANT {
namespace {

struct Choice {
  int expert;
  float weight;
  // Its place once the choices are sorted by expert.
  int row;
};

// Best first. NaN scores still choose distinct experts, so they spoil this token only.
void choose(const float* scores, int experts, bool renormalize, std::span<Choice> choices) {
  float total = 0;
  for (auto choice = choices.begin(); choice != choices.end(); ++choice) {
    int best = -1;
    for (int expert = 0; expert < experts; ++expert) {
      if (best >= 0 && !(scores[expert] > scores[best])) continue;
      const auto same = [&](const Choice& earlier) { return earlier.expert == expert; };
      if (std::none_of(choices.begin(), choice, same)) best = expert;
    }
    choice->expert = best;
    total += choice->weight = std::exp(scores[best] - scores[choices[0].expert]);
  }
  if (!renormalize) {
    total = 0;
    for (int expert = 0; expert < experts; ++expert)
      total += std::exp(scores[expert] - scores[choices[0].expert]);
  }
  for (Choice& choice : choices) choice.weight /= total;
}

struct Routing {
  std::vector<Choice> choices;
  // Expert e has rows [bounds[e], bounds[e + 1]), in the order of the tokens.
  std::vector<int> bounds;
  std::vector<std::vector<AdapterSpan>> spans;

  Routing(ThreadPool& pool, const Batch& batch, View scores, int top_k, bool renormalize)
      : choices(batch.num_tokens() * top_k), bounds(scores.columns + 1), spans(scores.columns) {
    pool.run_rows(batch.num_tokens(), scores.columns * top_k, [&](int token) {
      choose(scores[token], scores.columns, renormalize, std::span(choices).subspan(token * top_k, top_k));
    });
    for (const Choice& choice : choices) ++bounds[choice.expert + 1];
    for (int expert = 0; expert < scores.columns; ++expert) bounds[expert + 1] += bounds[expert];
    std::vector<int> next = bounds;
    for (Choice& choice : choices) choice.row = next[choice.expert]++;

    for (const AdapterSpan& span : batch.spans) {
      for (int index = span.begin * top_k; index < span.end * top_k; ++index) {
        const int row = choices[index].row;
        std::vector<AdapterSpan>& own = spans[choices[index].expert];
        if (own.empty() || own.back().adapter != span.adapter || own.back().end != row) {
          own.push_back({row, row, span.adapter});
        }
        ++own.back().end;
      }
    }
  }

  std::vector<Group> groups(const Linears& weights) const {
    std::vector<Group> groups;
    for (size_t e = 0; e < weights.size(); ++e)
      groups.push_back({weights[e].get(), bounds[e], bounds[e + 1], spans[e]});
    return groups;
  }
};

View take(Scratch<float>& scratch, int rows, int columns) {
  return {scratch.take(size_t(rows) * columns), rows, columns};
}

}  // namespace

Op fused_moe(View x, View scores, int top_k, Linears gate_up, Linears down, Activation activation, View out,
             bool renormalize) {
  const int count = scores.columns, hidden = x.columns;
  require(int(gate_up.size()) == count && int(down.size()) == count && top_k >= 1 && top_k <= count,
          "the scores do not fit the experts");
  const int inner = down[0]->inputs();
  for (int e = 0; e < count; ++e) {
    require(gate_up[e]->inputs() == hidden && gate_up[e]->outputs == 2 * inner &&
                down[e]->inputs() == inner && down[e]->outputs == hidden && out.columns == hidden,
            "the buffers do not fit the experts");
  }
  return [=](Engine& engine, const Batch& batch) {
    for (View view : {x, scores, out}) require_room(batch, view);
    const Routing routing(engine.pool, batch, scores, top_k, renormalize);
    const int rows = routing.choices.size();
    const View sorted = take(engine.expert_rows, rows, hidden);
    const View projected = take(engine.expert_gate_up, rows, 2 * inner);
    const View activated = take(engine.expert_activated, rows, inner);

    engine.pool.run_rows(rows, hidden / 4, [&](int index) {
      std::copy_n(x[index / top_k], hidden, sorted[routing.choices[index].row]);
    });
    matmul(engine, routing.groups(gate_up), rows, sorted, projected);
    activate_rows(engine.pool, activation, rows, projected, activated);
    matmul(engine, routing.groups(down), rows, activated, sorted);
    engine.pool.run_rows(batch.num_tokens(), hidden * top_k / 4, [&](int token) {
      for (int i = 0; i < hidden; i += kLanes) {
        Vec total{};
        for (const Choice& choice : std::span(routing.choices).subspan(token * top_k, top_k)) {
          total = fma(splat(choice.weight), load(sorted[choice.row] + i, hidden - i), total);
        }
        store(out[token] + i, total, hidden - i);
      }
    });
  };
}

}  // namespace graft::GRAFT_VARIANT
