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
void choose_best(std::span<const float> ranking, std::span<Choice> choices) {
  for (auto choice = choices.begin(); choice != choices.end(); ++choice) {
    int best = -1;
    for (int expert = 0; expert < int(ranking.size()); ++expert) {
      if (best >= 0 && !(ranking[expert] > ranking[best])) continue;
      const auto same = [&](const Choice& earlier) { return earlier.expert == expert; };
      if (std::none_of(choices.begin(), choice, same)) best = expert;
    }
    choice->expert = best;
  }
}

void choose_by_softmax(std::span<const float> scores, bool renormalize, std::span<Choice> choices) {
  choose_best(scores, choices);
  const float highest = scores[choices[0].expert];
  float total = 0;
  for (Choice& choice : choices) total += choice.weight = std::exp(scores[choice.expert] - highest);
  if (!renormalize) {
    total = 0;
    for (float score : scores) total += std::exp(score - highest);
  }
  for (Choice& choice : choices) choice.weight /= total;
}

void keep_best_groups(std::vector<float>& ranking, const RoutingConfig& config) {
  const int size = ranking.size() / config.num_groups;
  std::vector<float> best_two(config.num_groups), kept(ranking.size(), -INFINITY);
  for (int group = 0; group < config.num_groups; ++group) {
    const auto own = std::span(ranking).subspan(group * size, size);
    Choice two[2];
    choose_best(own, two);
    best_two[group] = own[two[0].expert] + own[two[1].expert];
  }
  std::vector<Choice> groups(config.top_groups);
  choose_best(best_two, groups);
  for (const Choice& group : groups)
    std::copy_n(&ranking[group.expert * size], size, &kept[group.expert * size]);
  ranking = std::move(kept);
}

void choose_by_sigmoid(std::span<const float> scores, const RoutingConfig& config,
                       std::span<Choice> choices) {
  const auto sigmoid = [&](int expert) { return 1 / (1 + std::exp(-scores[expert])); };
  std::vector<float> ranking = config.biases;
  ranking.resize(scores.size());
  for (size_t expert = 0; expert < scores.size(); ++expert) ranking[expert] += sigmoid(expert);
  if (config.top_groups < config.num_groups) keep_best_groups(ranking, config);
  choose_best(ranking, choices);
  float total = 1e-20f;
  for (Choice& choice : choices) total += choice.weight = sigmoid(choice.expert);
  for (Choice& choice : choices) choice.weight /= config.renormalize ? total : 1;
}

std::vector<Choice> choose(ThreadPool& pool, int tokens, View scores, const RoutingConfig& config) {
  std::vector<Choice> choices(tokens * config.top_k);
  pool.run_rows(tokens, scores.columns * config.top_k, [&](int token) {
    const std::span<const float> own_scores(scores[token], scores.columns);
    const auto own = std::span(choices).subspan(token * config.top_k, config.top_k);
    if (config.sigmoid) {
      choose_by_sigmoid(own_scores, config, own);
    } else {
      choose_by_softmax(own_scores, config.renormalize, own);
    }
    for (Choice& choice : own) choice.weight *= config.scales.empty() ? 1 : config.scales[choice.expert];
  });
  return choices;
}

struct Routing {
  std::vector<Choice> choices;
  // Expert e has rows [bounds[e], bounds[e + 1]), in the order of the tokens.
  std::vector<int> bounds;
  std::vector<std::vector<AdapterSpan>> spans;

  Routing(const Batch& batch, std::vector<Choice> chosen, int experts, int top_k)
      : choices(std::move(chosen)), bounds(experts + 1), spans(experts) {
    for (const Choice& choice : choices) ++bounds[choice.expert + 1];
    for (int expert = 0; expert < experts; ++expert) bounds[expert + 1] += bounds[expert];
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

void clamped_swiglu(ThreadPool& pool, ClampedSwiglu activation, View x, View out) {
  const float alpha = activation.first, limit = activation.second;
  pool.run_rows(out.rows, out.columns, [&](int row) {
    for (int i = 0; i < out.columns; i += kLanes) {
      const int count = std::min(kLanes, out.columns - i);
      Vec gate{}, up{};
      for (int lane = 0; lane < count; ++lane) {
        gate[lane] = std::min(x[row][2 * (i + lane)], limit);
        up[lane] = std::clamp(x[row][2 * (i + lane) + 1], -limit, limit);
      }
      store(out[row] + i, times_sigmoid(gate, alpha * gate) * (up + 1.0f), count);
    }
  });
}

}  // namespace

Op fused_moe(View x, View scores, RoutingConfig config, Linears gate_up, Linears down,
             ExpertActivation activation, View out) {
  const int count = scores.columns, hidden = x.columns, top_k = config.top_k;
  const auto fits = [&](const std::vector<float>& each) { return each.empty() || int(each.size()) == count; };
  require(int(gate_up.size()) == count && int(down.size()) == count && top_k >= 1 && top_k <= count &&
              fits(config.biases) && fits(config.scales),
          "the scores do not fit the experts");
  require(config.top_groups == config.num_groups ||
              (config.top_groups > 0 && config.top_groups < config.num_groups &&
               count % config.num_groups == 0 && count / config.num_groups >= 2),
          "the groups do not fit the experts");
  const int inner = down[0]->inputs(), projected_width = gate_up[0]->outputs;
  require(projected_width == 2 * inner || (projected_width == inner && activation.index() == 0),
          "the experts do not fit their activation");
  for (int e = 0; e < count; ++e) {
    require(gate_up[e]->inputs() == hidden && gate_up[e]->outputs == projected_width &&
                down[e]->inputs() == inner && down[e]->outputs == hidden && out.columns == hidden,
            "the buffers do not fit the experts");
  }
  return [=](Engine& engine, const Batch& batch) {
    require_room(batch, x, scores, out);
    const Routing routing(batch, choose(engine.pool, batch.num_tokens(), scores, config), count, top_k);
    const int rows = routing.choices.size();
    const View sorted = take(engine.expert_rows, rows, hidden);
    const View projected = take(engine.expert_gate_up, rows, projected_width);
    const View activated = take(engine.expert_activated, rows, inner);

    engine.pool.run_rows(rows, hidden / 4, [&](int index) {
      std::copy_n(x[index / top_k], hidden, sorted[routing.choices[index].row]);
    });
    matmul(engine, routing.groups(gate_up), rows, sorted, projected);
    if (const auto* plain = std::get_if<Activation>(&activation)) {
      activate_rows(engine.pool, *plain, rows, projected, activated);
    } else {
      clamped_swiglu(engine.pool, std::get<ClampedSwiglu>(activation), projected, activated);
    }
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

Op linear_per_head(View x, Linears weights, View out) {
  const int heads = weights.size();
  for (const auto& weight : weights) {
    require(weight->inputs() * heads == x.columns && weight->outputs * heads == out.columns,
            "the buffers do not fit the heads");
  }
  return [=](Engine& engine, const Batch& batch) {
    require_room(batch, x, out);
    const int rows = batch.num_tokens() * heads;
    std::vector<Choice> all(rows);
    for (int index = 0; index < rows; ++index) all[index].expert = index % heads;
    const Routing routing(batch, std::move(all), heads, heads);
    const View from = take(engine.expert_rows, rows, x.columns / heads);
    const View to = take(engine.expert_gate_up, rows, out.columns / heads);
    engine.pool.run_rows(rows, from.columns / 4, [&](int index) {
      std::copy_n(x.data + size_t(index) * from.columns, from.columns, from[routing.choices[index].row]);
    });
    matmul(engine, routing.groups(weights), rows, from, to);
    engine.pool.run_rows(rows, to.columns / 4, [&](int index) {
      std::copy_n(to[routing.choices[index].row], to.columns, out.data + size_t(index) * to.columns);
    });
  };
}

}  // namespace graft::GRAFT_VARIANT
