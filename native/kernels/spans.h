// The tokens of a batch: backends/protocol.py's spans, in the order of their rows.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

namespace headrace {

// For rotary embeddings: in time, down an image and across it.
using Positions = std::array<int, 3>;

struct Span {
  int start;
  int length;
  std::vector<int> pages;
  int state;
  std::vector<int> trail;
  int first_row;
  std::vector<int> rotary;  // three positions for each token; empty where all are its index

  Positions positions(int token) const {
    if (rotary.empty()) return {start + token, start + token, start + token};
    return {rotary[3 * token], rotary[3 * token + 1], rotary[3 * token + 2]};
  }
};

struct Spans {
  std::vector<Span> all;
  int rows = 0;

  const Span& of_row(int row) const {
    return std::ranges::upper_bound(all, row, {}, &Span::first_row)[-1];
  }
};

}  // namespace headrace
