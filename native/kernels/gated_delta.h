// The gated delta net. A tile of a head's state stays in the first-level cache for a whole span,
// where the plain recurrence takes fewer operations than its chunked form.
#pragma once

#include "runner.h"
#include "spans.h"

namespace headrace {

// As layers/ops.py describes it.
struct DeltaShape {
  int key_heads;
  int value_heads;
  int key_dim;
  int value_dim;
  std::vector<float> convolution;  // [taps][channels]
  std::vector<float> rates;
  std::vector<float> time_bias;
  RMSNorm output_norm;
  bool tiled;
  bool sigmoid_gate;
};

class GatedDeltaNet {
 public:
  // `states` holds `slots` states and must outlive it. Each is the heads' matrices, tile by tile,
  // then the convolution's latest inputs, oldest first.
  GatedDeltaNet(DeltaShape shape, Buffer states, int slots);

  // Advances the spans' states and writes the normalised, gated heads. Overwrites `projected`.
  void advance(Runner& runner, const Spans& spans, Table projected, Table out) const;

 private:
  int key_width() const { return shape_.key_heads * shape_.key_dim; }
  int value_width() const { return shape_.value_heads * shape_.value_dim; }
  int channels() const { return 2 * key_width() + value_width(); }
  size_t head_floats() const;
  float* state(int slot) const { return states_ + slot * state_floats_; }

  void check(const Spans& spans, Table projected, Table out) const;
  void convolve(const Kernels& kernels, const Span& span, int first_channel, int count,
                Table projected) const;
  void prepare_key_head(const Kernels& kernels, const Span& span, int head, Table projected) const;
  void advance_head(const Runner& runner, const Span& span, int head, Table projected,
                    Table out) const;

  DeltaShape shape_;
  int taps_;
  size_t state_floats_;
  float* states_;
  int slots_;
  // Norms that give a key length 1, and a query length 1 / sqrt(key_dim).
  RMSNorm key_norm_, query_norm_;
};

}  // namespace headrace
