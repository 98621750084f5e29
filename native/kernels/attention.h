// Causal attention over a paged cache of keys and values.
#pragma once

#include <optional>

#include "paged.h"
#include "rope.h"

namespace headrace {

// As layers/ops.py describes it.
struct AttentionShape {
  int heads;
  int kv_heads;
  int head_dim;
  float score_scale;
  RoPE rope;
  std::optional<RMSNorm> query_norm;
  std::optional<RMSNorm> key_norm;
  bool gated;
  int window;
  int ring_pages;  // in each state slot; 0 where spans name their pages
  bool normalises_values;
  std::vector<float> sinks;
  bool appends;
};

class Attention {
 public:
  // `pages` is this block's cache, which must outlive it.
  Attention(AttentionShape shape, bool eight_bit, Buffer pages);

  // Appends the spans' keys and values, and writes the gated heads. Overwrites `projected`.
  void attend(Runner& runner, const Spans& spans, Table projected, Table out);

  // The same, where each token sees only the blocks of `block` tokens that its row of `chosen`
  // lists, as an Indexer does.
  void attend_blocks(Runner& runner, const Spans& spans, Table projected, Table chosen, int block,
                     Table out);

 private:
  int query_stride() const { return shape_.head_dim * (shape_.gated ? 2 : 1); }
  int first_seen(int position) const {
    return shape_.window ? std::max(0, position + 1 - shape_.window) : 0;
  }
  int first_page(const Span& span) const { return first_seen(span.start) / PAGE_TOKENS; }
  int segment_pages(const Span& span) const;
  int segments_of(const Span& span) const;
  const Spans& in_rings(const Spans& spans);
  void check(const Spans& spans, Table projected, Table out) const;
  void append(Runner& runner, const Spans& spans, Table projected) const;
  void append_token(const Runner& runner, const Span& span, int token, float* projected) const;
  void store(const Kernels& kernels, const float* values, uint8_t* at, size_t stride,
             float* scale) const;
  void run(const Kernels& kernels, const AttentionTask& task, bool segmented, Table projected,
           Table results) const;

  AttentionShape shape_;
  std::optional<RMSNorm> value_norm_;
  PageLayout layout_;
  uint8_t* pages_;
  int page_count_;
  Spans ringed_;
  std::vector<AttentionTask> tasks_;
};

}  // namespace headrace
