// Causal attention over a paged cache of keys and values.
#pragma once

#include <optional>

#include "runner.h"
#include "spans.h"

namespace headrace {

// As layers/ops.py describes it.
struct AttentionShape {
  int heads;
  int kv_heads;
  int head_dim;
  float score_scale;
  std::vector<double> frequencies;
  bool interleaved;
  std::optional<RMSNorm> query_norm;
  std::optional<RMSNorm> key_norm;
  bool gated;
  int window;
  int ring_pages;  // in each state slot; 0 where spans name their pages
  float rope_gain = 1;
  bool normalises_values = false;
  std::vector<float> sinks{};
  bool appends = true;
  std::vector<int> axes{};  // which of a token's three positions turns each pair; empty for one
};

class Attention {
 public:
  // `pages` is this block's cache: `page_count` pages, which must outlive it.
  Attention(AttentionShape shape, bool eight_bit, Buffer pages, int page_count);

  // Appends the spans' keys and values, and writes the gated heads. Overwrites `projected`.
  void attend(Runner& runner, const Spans& spans, Table projected, Table out);

  // The same, where each token sees only the blocks of `block` tokens that its row of `chosen`
  // lists, as an Indexer does.
  void attend_blocks(Runner& runner, const Spans& spans, Table projected, Table chosen, int block,
                     Table out);

 private:
  // Some of a span's queries that share a key/value head, counted token by token, against one
  // segment of its pages.
  struct Task {
    const Span* span;
    int kv_head;
    int first_query;
    int queries;
    int segment;
  };

  int query_stride() const { return shape_.head_dim * (shape_.gated ? 2 : 1); }
  int first_seen(int position) const {
    return shape_.window ? std::max(0, position + 1 - shape_.window) : 0;
  }
  int first_page(const Span& span) const { return first_seen(span.start) / PAGE_TOKENS; }
  int segment_pages(const Span& span) const;
  int segments_of(const Span& span) const;
  const Spans& in_rings(const Spans& spans);
  void check(const Spans& spans, Table projected, Table out) const;
  void append(const Runner& runner, const Span& span, int token, float* projected) const;
  void store(const Kernels& kernels, const float* values, uint8_t* at, size_t stride,
             float* scale) const;
  void run(const Kernels& kernels, const Task& task, bool segmented, Table projected,
           Table results) const;

  AttentionShape shape_;
  std::optional<RMSNorm> value_norm_;
  PageLayout layout_;
  uint8_t* pages_;
  int page_count_;
  Spans ringed_;
  std::vector<Task> tasks_;
  std::vector<const Span*> span_of_row_;
};

}  // namespace headrace
