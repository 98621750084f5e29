#include "moe.h"

#include <cmath>
#include <numeric>

namespace headrace {

int Experts::parts() const {
  const auto of = [](const Matrix& matrix) { return 1 + bool(matrix.scales) + bool(matrix.zeros); };
  return of(shape.gate) + of(shape.up) + of(shape.down);
}

void Router::take_best(const float* merits, int* best) const {
  for (int expert = 0; expert < gate.outputs; ++expert) {
    int place = std::min(expert, top_k);
    for (; place > 0 && merits[expert] > merits[best[place - 1]]; --place) {
      if (place < top_k) best[place] = best[place - 1];
    }
    if (place < top_k) best[place] = expert;
  }
}

void Router::drop_groups(float* merits) const {
  const int size = gate.outputs / groups;
  std::vector<float> sums(groups);
  for (int group = 0; group < groups; ++group) {
    float first = -INFINITY, second = first;
    for (const float merit : std::span(merits + group * size, size)) {
      second = std::max(second, std::min(first, merit));
      first = std::max(first, merit);
    }
    sums[group] = size > 1 ? first + second : first;
  }
  for (int group = 0; group < groups; ++group) {
    int ahead = 0;
    for (int other = 0; other < groups; ++other) {
      ahead += other < group ? sums[other] >= sums[group] : sums[other] > sums[group];
    }
    if (ahead >= chosen_groups) std::fill_n(merits + group * size, size, -INFINITY);
  }
}

void Router::choose(const Kernels& kernels, float* logits, int* best, float* weights) const {
  const int count = gate.outputs;
  const auto logistic = [](float x) { return 1 / (1 + std::exp(-x)); };
  std::vector<float> merits = choice_bias;
  for (size_t expert = 0; expert < merits.size(); ++expert)
    merits[expert] += logistic(logits[expert]);
  if (chosen_groups < groups) drop_groups(merits.data());
  take_best(merits.empty() ? logits : merits.data(), best);

  if (!sigmoid) kernels.exponentials(logits, count, logits[best[0]], 1, logits);
  for (int k = 0; k < top_k; ++k)
    weights[k] = sigmoid ? logistic(logits[best[k]]) : logits[best[k]];
  float mass = 1;
  if (renormalise) mass = std::accumulate(weights, weights + top_k, 1e-20f);
  else if (!sigmoid) mass = std::accumulate(logits, logits + count, 0.f);
  for (int k = 0; k < top_k; ++k) {
    weights[k] = weights[k] / mass * (scales.empty() ? 1 : scales[best[k]]);
  }
}

void Dispatch::route(const MoE& moe, Input input, Input router_input,
                     std::span<const float> row_heat) {
  const Router& router = moe.router;
  const Table hidden = input.rows;
  const int count = moe.experts.count(), rows = hidden.rows;
  moe.experts.shape.check(hidden.width);
  if (moe.shared) moe.shared->check(hidden.width);
  const auto covers = [&](const std::vector<float>& table) { return int(table.size()) == count; };
  require(router.gate.outputs == count && router.gate.columns == hidden.width &&
              router_input.rows.width == hidden.width && router.top_k > 0 &&
              router.top_k <= count && int(row_heat.size()) == rows &&
              (router.scales.empty() || covers(router.scales)) &&
              (covers(router.choice_bias) ||
               (router.choice_bias.empty() && router.chosen_groups >= router.groups)),
          "a router does not fit its experts");
  const auto& gate = moe.shared_gate;
  require(!gate || (gate->outputs == 1 && gate->columns == hidden.width),
          "a shared expert's gate has the wrong shape");

  moe_ = &moe;
  applied_ = 0;
  const Workspace& workspace = runner_.workspace;
  const int width = (router.top_k + bool(moe.shared)) * hidden.width;
  outputs_ = {workspace.expert_outputs.as<float>(size_t(rows) * width), rows, width};
  logits_ = {workspace.router.as<float>(size_t(rows) * (count + 1)), rows, count + 1};
  const bool is_apart = router_input != input;
  if (is_apart) {
    const Row* own = runner_.prepare(router_input.rows, router_input.norm, logits_).data();
    const Product product{router.gate, own, rows, 0, 1, false};
    runner_.multiply({&product, 1});
  }
  inputs_ = runner_.prepare(hidden, input.norm, logits_);
  const Product products[] = {{router.gate, inputs_.data(), rows, 0, 1, false},
                              {gate.value_or(Matrix{}), inputs_.data(), rows, count, 1, false}};
  runner_.multiply({products + is_apart, products + (gate ? 2 : 1)});

  choices_.resize(size_t(rows) * router.top_k);
  weights_.resize(choices_.size());
  runner_.for_rows(rows, 4 * count, [&](int row) {
    const size_t first = size_t(row) * router.top_k;
    router.choose(runner_.kernels, logits_[row], &choices_[first], &weights_[first]);
  });
  group_by_expert(row_heat);
}

std::vector<int> Dispatch::guess(const MoE& moe, Input router_input) {
  route(moe, router_input, router_input, std::vector<float>(router_input.rows.rows));
  moe_ = nullptr;
  std::vector<float> weights(moe.experts.count());
  for (size_t use = 0; use < choices_.size(); ++use) {
    if (weights_[use] > 0) weights[choices_[use]] += weights_[use];  // NaN would not sort
  }
  std::vector<int> ranked = experts_;
  std::sort(ranked.begin(), ranked.end(), [&](int a, int b) { return weights[a] > weights[b]; });
  return ranked;
}

void Dispatch::group_by_expert(std::span<const float> row_heat) {
  const int count = moe_->experts.count(), top_k = moe_->router.top_k;
  const int hidden = moe_->router.gate.columns;
  ends_.assign(count, 0);
  heat_.assign(count, 0);
  for (size_t use = 0; use < choices_.size(); ++use) {
    ++ends_[choices_[use]];
    heat_[choices_[use]] += row_heat[use / top_k];
  }
  experts_.clear();
  for (int expert = 0; expert < count; ++expert) {
    if (ends_[expert] == 0) continue;
    heat_[experts_.size()] = heat_[expert];
    experts_.push_back(expert);
  }
  heat_.resize(experts_.size());

  // Each expert's start advances to its end as its uses are placed.
  std::exclusive_scan(ends_.begin(), ends_.end(), ends_.begin(), 0);
  uses_.resize(choices_.size());
  for (size_t use = 0; use < choices_.size(); ++use) {
    const int row = int(use / top_k);
    float* output = outputs_[row] + use % top_k * hidden;
    uses_[ends_[choices_[use]]++] = {inputs_[row].floats, inputs_[row].strips, output};
  }
}

void Dispatch::apply_shared() {
  require(moe_ && moe_->shared, "no batch has been routed past a shared expert");
  for (int row = 0; row < outputs_.rows; ++row) {
    inputs_[row].output = outputs_[row] + moe_->router.top_k * moe_->router.gate.columns;
  }
  const UnitJob job{*moe_->shared, inputs_};
  // Every token passes through this expert at full weight, so its rounding would cost the most.
  runner_.apply_units({&job, 1}, 1, false, Precision::REFINED);
}

void Dispatch::apply(std::span<const int> indices, std::span<const uint64_t> addresses) {
  require(moe_, "no batch has been routed");
  const size_t parts = moe_->experts.parts();
  require(addresses.size() == indices.size() * parts, "experts came with the wrong parts");
  jobs_.clear();
  for (size_t i = 0; i < indices.size(); ++i) {
    const int expert = experts_.at(indices[i]), first = expert ? ends_[expert - 1] : 0;
    jobs_.push_back({moe_->experts.at(expert, &addresses[i * parts]),
                     {&uses_[first], size_t(ends_[expert] - first)}});
  }
  runner_.apply_units(jobs_, 1, false);
  applied_ += indices.size();
}

void Dispatch::add_to(Table hidden, float scale) {
  require(moe_ && applied_ == experts_.size(), "some experts have not been applied");
  require(hidden.rows == outputs_.rows && hidden.width == moe_->router.gate.columns,
          "this is not the batch that was routed");
  const int top_k = moe_->router.top_k;
  runner_.for_rows(hidden.rows, hidden.width, [&](int row) {
    const auto add = [&](int place, float weight) {
      const float* result = outputs_[row] + place * hidden.width;
      runner_.kernels.add_scaled(result, weight * scale, hidden.width, hidden[row]);
    };
    for (int k = 0; k < top_k; ++k) add(k, weights_[size_t(row) * top_k + k]);
    if (!moe_->shared) return;
    const float* gate = &logits_[row][logits_.width - 1];
    add(top_k, moe_->shared_gate ? 1 / (1 + std::exp(-*gate)) : 1);
  });
}

}  // namespace headrace
