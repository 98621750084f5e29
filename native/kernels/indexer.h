// Chooses the blocks of tokens that sparse attention reads.
#pragma once

#include "rope.h"
#include "runner.h"

namespace headrace {

// As layers/sparse.py describes it.
struct IndexerShape {
  int heads;
  int block;
  int top_blocks;
  RoPE rope;
  RMSNorm query_norm;
  RMSNorm key_norm;
};

class Indexer {
 public:
  // `pages` must outlive it. They are laid out as backends/caches.py says.
  Indexer(IndexerShape shape, Buffer pages);

  // Appends the spans' keys, and lists each token's blocks. Overwrites `projected`.
  void choose(Runner& runner, const Spans& spans, Table projected, Table chosen) const;

 private:
  struct Token {
    const Span* span;
    int position;
  };

  int page_blocks() const { return PAGE_TOKENS / shape_.block; }
  int finished(const Token& token) const { return (token.position + 1) / shape_.block; }
  uint16_t* key(const Token& token, int page, int row) const;
  uint16_t* start_of_block(const Token& token) const;
  void finish_block(const Runner& runner, const Token& last) const;
  void score(const Kernels& kernels, const Token& token, const float* queries, int first_page,
             float* scores) const;
  void select(int finished, const float* scores, float* spare, float* chosen) const;

  IndexerShape shape_;
  int dim_;
  size_t page_halves_;
  int page_count_;
  uint16_t* pages_;
};

}  // namespace headrace
