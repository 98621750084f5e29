// The CPU's share of a GPU's missing experts: mailbox.h's ExpertComputer.
#pragma once

#include <map>

#include "mailbox.h"
#include "moe.h"

namespace headrace {

class Assistant {
 public:
  // It takes any number of assists, so many at a time. The runner's workspace must hold that many
  // rows of any of the layers.
  static constexpr int ROWS = 64;

  Assistant(Runner& runner, std::map<int, Experts> layers, int hidden);
  Assistant(const Assistant&) = delete;

  ExpertComputer* computer() { return &computer_; }

 private:
  void apply(int layer, std::span<const Assist> assists,
             const unsigned long long (*parts)[MAX_PARTS], const unsigned short* inputs,
             float* outputs);

  Runner& runner_;
  const std::map<int, Experts> layers_;
  const int hidden_;
  ExpertComputer computer_;
  std::vector<int> order_;  // of the assists, by expert
  Row rows_[ROWS];
  std::vector<UnitJob> jobs_;
};

}  // namespace headrace
