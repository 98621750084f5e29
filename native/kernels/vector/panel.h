// What the integer and float matrix kernels share.
//
// A few tokens take each weight row straight from memory. More tokens share a panel: some rows,
// unpacked once into the first-level cache and transposed, so that each lane is one output.
#pragma once

#include "simd.h"

namespace headrace {
namespace {

constexpr int PANEL_VECTORS = 2;
constexpr int PANEL_ROWS = PANEL_VECTORS * LANES;
static_assert(OUTPUT_TILE % PANEL_ROWS == 0);

// Memory delivers more when a thread reads several distant places at once.
// Narrow vectors cannot keep up with memory anyway.
constexpr int STREAMS = LANES >= 8 ? 4 : 1;

ALWAYS_INLINE const uint8_t* row_data(const Matrix& matrix, int row) {
  return matrix.data + row * matrix.row_bytes;
}

// Divides some outputs among COUNT streams, each of which takes its rows in order.
template <int COUNT>
class Streams {
 public:
  static constexpr int AHEAD_BYTES = COUNT > 2 ? 2048 : 4096;

  ALWAYS_INLINE Streams(const Matrix& matrix, int first_output, int end_output)
      : length((end_output - first_output + COUNT - 1) / COUNT),
        first_(first_output),
        end_(end_output) {
    const size_t bytes = lesser<size_t>(AHEAD_BYTES, length * matrix.row_bytes);
    for (size_t done = 0; done < bytes; done += 64) {
      UNROLLED for (int r = 0; r < COUNT; ++r) prefetch(row_data(matrix, row(r, 0)), done, 64);
    }
  }

  bool has(int stream, int step) const { return first_ + stream * length + step < end_; }
  // A stream that has run out repeats the last row.
  int row(int stream, int step) const { return lesser(first_ + stream * length + step, end_ - 1); }

  const int length;

 private:
  const int first_, end_;
};

ALWAYS_INLINE void deliver(const Product& product, int token, int output, float result) {
  float& target = product.rows[token].output[product.offset + output];
  target = result * (product.scale * product.matrix.factor) + (product.accumulate ? target : 0.f);
}

// Where a panel lies in its matrix.
struct PanelPlace {
  int first_output;
  int outputs;
  int first_column;
  int columns;
};

template <int TOKENS>
ALWAYS_INLINE void deliver(const Product& product, int first_token, PanelPlace place,
                           const Floats (&sums)[TOKENS][PANEL_VECTORS]) {
  const float scale = product.scale * product.matrix.factor;
  const bool accumulate = product.accumulate || place.first_column > 0;
  UNROLLED for (int t = 0; t < TOKENS; ++t) {
    float* target = product.rows[first_token + t].output + product.offset + place.first_output;
    UNROLLED for (int v = 0; v < PANEL_VECTORS; ++v) {
      const int lanes = place.outputs - v * LANES;
      if (lanes <= 0) break;
      const Floats before = accumulate ? load(target + v * LANES, lanes) : Floats{};
      store(target + v * LANES, sums[t][v] * scale + before, lanes);
    }
  }
}

// Sends for some tokens' share of the panel below, in a matrix of T. Asking for all of it at once
// would stall the products.
template <class T>
ALWAYS_INLINE void prefetch_share(const Product& product, PanelPlace place, int first_token,
                                  int tokens) {
  const uint8_t* start =
      row_data(product.matrix, place.first_output) + place.first_column * sizeof(T);
  const int end = (first_token + tokens) * PANEL_ROWS / product.count;
  for (int row = first_token * PANEL_ROWS / product.count; row < end; ++row) {
    prefetch(start, (PANEL_ROWS + row) * product.matrix.row_bytes, place.columns * sizeof(T));
  }
}

template <class Body>
ALWAYS_INLINE void for_panels(const Matrix& matrix, int first_output, int end_output,
                              int panel_columns, Body body) {
  for (int output = first_output; output < end_output; output += PANEL_ROWS) {
    for (int column = 0; column < matrix.columns; column += panel_columns) {
      body(PanelPlace{output, lesser(PANEL_ROWS, end_output - output), column,
                      lesser(panel_columns, matrix.columns - column)});
    }
  }
}

}  // namespace
}  // namespace headrace
