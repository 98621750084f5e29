// Rotary position embeddings.
#pragma once

#include "kernels.h"
#include "spans.h"

namespace headrace {

// As layers/ops.py describes it.
struct RoPE {
  RoPE(std::vector<double> frequencies, bool interleaved, float gain, std::vector<int> axes);

  int dim() const { return 2 * int(frequencies.size()); }

  std::vector<double> frequencies;
  bool interleaved;
  float gain;
  std::vector<int> axes;  // which of a token's three positions turns each pair
};

// One token's angles, for all of its heads.
class Rotation {
 public:
  Rotation(const RoPE& rope, const Positions& positions);

  // Turns the head's first `rope.dim()` values.
  void apply(float* head) const;

 private:
  const RoPE& rope_;
  float cosines_[MOST_HEAD_DIM / 2], sines_[MOST_HEAD_DIM / 2];
};

}  // namespace headrace
