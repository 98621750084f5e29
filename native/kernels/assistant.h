// The CPU's share of a GPU's missing experts: mailbox.h's ExpertComputer.
#pragma once

#include <map>

#include "mailbox.h"
#include "moe.h"

namespace headrace {

class Assistant {
 public:
  // The runner's workspace must hold MAX_ASSISTS rows of any of the layers.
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
  std::vector<float> inputs_;
  std::vector<UnitJob> jobs_;
};

}  // namespace headrace
