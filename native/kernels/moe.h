// Routed experts, applied in whatever order their weights arrive.
#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "runner.h"

namespace headrace {

// One layer's experts, wherever their bytes happen to be.
struct Experts {
  Unit shape;                  // its `scales` and `zeros` only say whether there are any
  std::vector<float> factors;  // gate, up and down of each expert
  std::shared_ptr<const std::vector<float>> biases;  // likewise; empty for none

  int count() const { return int(factors.size() / 3); }
  int parts() const;
  // `addresses` are in the order of ExpertSet.parts.
  template <class Address>
  Unit at(int expert, const Address* addresses) const {
    Unit unit = shape;
    const float* factor = &factors[3 * size_t(expert)];
    const float* bias = biases->data() + biases->size() / count() * expert;
    for (Matrix* matrix : {&unit.gate, &unit.up, &unit.down}) {
      matrix->data = reinterpret_cast<const uint8_t*>(*addresses++);
      if (matrix->scales) matrix->scales = reinterpret_cast<const uint8_t*>(*addresses++);
      if (matrix->zeros) matrix->zeros = reinterpret_cast<const uint8_t*>(*addresses++);
      matrix->factor = *factor++;
      if (!biases->empty()) matrix->bias = std::exchange(bias, bias + matrix->outputs);
    }
    return unit;
  }
};

// As layers/ops.py describes it.
struct Router {
  Matrix gate;
  int top_k;
  bool renormalise;
  bool sigmoid;
  std::vector<float> choice_bias;  // empty where the logits rank the experts
  int groups;
  int chosen_groups;
  std::vector<float> scales;  // of each expert's weight; empty for none

  // Overwrites the logits. The choices are distinct and valid even when those are not finite.
  void choose(const Kernels& kernels, float* logits, int* best, float* weights) const;

 private:
  void take_best(const float* merits, int* best) const;
  void drop_groups(float* merits) const;
};

// Rows, and the norm that they have yet to pass.
struct Input {
  Table rows;
  const RMSNorm* norm;

  bool operator==(const Input& other) const {
    return rows.data == other.rows.data && norm == other.norm;
  }
};

struct MoE {
  Router router;
  Experts experts;
  std::optional<Unit> shared;
  std::optional<Matrix> shared_gate;
};

// One batch's way through one mixture: `route`, `apply_shared` and `apply` until every expert has
// had its turn, then `add_to`. Each result has a row of its own and they are summed in router
// order, so the order of arrival changes nothing.
class Dispatch {
 public:
  explicit Dispatch(Runner& runner) : runner_(runner) {}

  // A use adds its row's `row_heat` to the expert's heat.
  void route(const MoE& moe, Input input, Input router_input, std::span<const float> row_heat);
  // Routes a batch that has yet to reach this mixture, and returns the experts that it chose, with
  // the most weight first. Nothing may be applied until the next `route`.
  std::vector<int> guess(const MoE& moe, Input router_input);
  void apply_shared();
  // `indices` are into `experts()`; `addresses` holds the parts of each in turn.
  void apply(std::span<const int> indices, std::span<const uint64_t> addresses);
  void add_to(Table hidden, float scale);

  const std::vector<int>& experts() const { return experts_; }
  const std::vector<float>& heat() const { return heat_; }

 private:
  void group_by_expert(std::span<const float> row_heat);

  Runner& runner_;
  const MoE* moe_ = nullptr;
  std::span<Row> inputs_;
  Table logits_{};   // the router's, then the shared gate's
  Table outputs_{};  // per row: each chosen expert's result, then the shared one's

  std::vector<int> choices_;    // [row][top_k]
  std::vector<float> weights_;  // [row][top_k]
  std::vector<int> experts_;    // those that were chosen, ascending
  std::vector<float> heat_;
  std::vector<Row> uses_;  // by expert
  std::vector<int> ends_;  // of each expert's uses, by id
  std::vector<UnitJob> jobs_;
  size_t applied_ = 0;
};

}  // namespace headrace
