// Routed experts, applied in whatever order their weights arrive.
#pragma once

#include <optional>

#include "runner.h"

namespace headrace {

// One layer's experts, wherever their bytes happen to be.
struct Experts {
  Unit shape;                  // its `scales` pointers only say whether there are any
  std::vector<float> factors;  // gate, up and down of each expert

  int count() const { return int(factors.size() / 3); }
  int parts() const;
  // `addresses` are in the order of ExpertSet.parts.
  template <class Address>
  Unit at(int expert, const Address* addresses) const {
    Unit unit = shape;
    const float* factor = &factors[3 * size_t(expert)];
    for (Matrix* matrix : {&unit.gate, &unit.up, &unit.down}) {
      matrix->data = reinterpret_cast<const uint8_t*>(*addresses++);
      if (matrix->scales) matrix->scales = reinterpret_cast<const uint8_t*>(*addresses++);
      matrix->factor = *factor++;
    }
    return unit;
  }
};

struct MoE {
  Matrix router;
  Experts experts;
  int top_k;
  bool renormalise;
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
  void route(const MoE& moe, Table hidden, const RMSNorm* norm, std::span<const float> row_heat);
  // Routes a batch that has yet to reach this mixture, and returns the experts that it chose, with
  // the most weight first. Nothing may be applied until the next `route`.
  std::vector<int> guess(const MoE& moe, Table hidden, const RMSNorm* norm);
  void apply_shared();
  // `indices` are into `experts()`; `addresses` holds the parts of each in turn.
  void apply(std::span<const int> indices, std::span<const uint64_t> addresses);
  void add_to(Table hidden, float scale);

  const std::vector<int>& experts() const { return experts_; }
  const std::vector<float>& heat() const { return heat_; }

 private:
  void choose(int row, float* logits);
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
