// Causal attention over a paged cache of latents, with the key matrices absorbed into the queries.
#pragma once

#include "head_matrices.h"
#include "paged.h"
#include "rope.h"

namespace headrace {

// As layers/latent.py describes it.
struct LatentShape {
  HeadMatrices absorb;
  HeadMatrices expand;
  RMSNorm norm;
  RoPE rope;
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
  void check(const Spans& spans, Table queries, Table compressed, Table absorbed) const;
  void append(const Runner& runner, const Span& span, int token, const float* queries,
              const float* compressed, float* absorbed) const;
  void run(const Kernels& kernels, const AttentionTask& task, Table absorbed,
           float* partials) const;
  // A segment's result is followed by the log of its mass.
  size_t partial_at(int row, int head, int segment) const {
    return ((size_t(row) * heads_ + head) * MOST_SEGMENTS + segment) * (rank_ + 1);
  }

  LatentShape shape_;
  int heads_, rank_, rope_dim_, width_;
  PageLayout layout_;
  Buffer pages_;
  std::vector<AttentionTask> tasks_;
};

}  // namespace headrace
