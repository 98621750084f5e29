// Products with one matrix for each head, from weights as they are stored.
#pragma once

#include "runner.h"

namespace headrace {

// As layers/latent.py describes it.
struct HeadMatrices {
  Matrix stored;
  int heads;
  int first_row;
  int rows;
  bool transposed;

  int inputs() const { return transposed ? rows : stored.columns; }
  int outputs() const { return transposed ? stored.columns : rows; }

  // Each head has an even share of a row of `x` and of `out`, and uses the start of it.
  void multiply(Runner& runner, Table x, Table out) const;
};

}  // namespace headrace
