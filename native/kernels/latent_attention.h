// Causal attention over a paged cache of latents, with the key matrices absorbed into the queries.
#pragma once

#include "head_matrices.h"
#include "spans.h"

namespace headrace {

// As layers/latent.py describes it.
struct LatentShape {
  HeadMatrices absorb;
  HeadMatrices expand;
  RMSNorm norm;
  std::vector<double> frequencies;
  bool interleaved;
  float rope_gain;
  float score_scale;
};

class LatentAttention {
 public:
  // `pages` must outlive it, and are laid out as backends/caches.py says.
  LatentAttention(LatentShape shape, bool eight_bit, Buffer pages);

  // `absorbed` is scratch, as wide as a cache entry for each head.
  void attend(Runner& runner, const Spans& spans, Table queries, Table compressed, Table absorbed,
              Table out);

 private:
  // Some of a span's queries, counted token by token, against one segment of its pages.
  struct Task {
    const Span* span;
    int first_query;
    int queries;
    int segment;
  };

  void check(const Spans& spans, Table queries, Table compressed, Table absorbed) const;
  void append(const Runner& runner, const Span& span, int position, const float* queries,
              const float* compressed, float* absorbed) const;
  void run(const Kernels& kernels, const Task& task, Table absorbed, float* partials) const;
  // A segment's result is followed by the log of its mass.
  size_t partial_at(int row, int head, int segment) const {
    return ((size_t(row) * heads_ + head) * MOST_SEGMENTS + segment) * (rank_ + 1);
  }

  LatentShape shape_;
  int heads_, rank_, rope_dim_, width_;
  PageLayout layout_;
  Buffer pages_;
  std::vector<Task> tasks_;
  std::vector<const Span*> span_of_row_;
};

}  // namespace headrace
