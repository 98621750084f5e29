// The tokens of a batch: backends/protocol.py's spans, in the order of their rows.
#pragma once

#include <vector>

namespace headrace {

struct Span {
  int start;
  int length;
  std::vector<int> pages;
  int state;
  std::vector<int> trail;
  int first_row;
  std::vector<int> rotary;  // three positions for each token; empty where all are its index
};

struct Spans {
  std::vector<Span> all;
  int rows = 0;
};

}  // namespace headrace
