// Drawing a token, as backends/sampling.py defines it.
#pragma once

#include "runner.h"

namespace headrace {

constexpr int NOT_FINITE = -1;

struct SamplingMetadata {
  double temperature;
  int64_t top_k;
  double top_p;
  double min_p;
  double uniform;
};

// Uses the workspace's router buffer.
int draw_token(const Runner& runner, std::span<const float> logits, const SamplingMetadata& draw);

}  // namespace headrace
