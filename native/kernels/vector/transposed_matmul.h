// Matrix kernels for integers that are stored transposed (see encodings/grouped.h). Neighbouring
// rows lie side by side, as they do in a panel, so even a lone token goes through panels.
#pragma once

#include "encodings/grouped.h"
#include "integer_matmul.h"

namespace headrace {
namespace {

// Eight rows from `row` on, which become the panel's eight from `lane` on.
template <class E>
ALWAYS_INLINE void unpack_eight_rows(const Matrix& matrix, PanelPlace place, int row, int lane,
                                     const uint8_t* lines, size_t line_bytes,
                                     PanelStrip<RUN_WEIGHTS>& panel) {
  constexpr int BIAS = Affine<E>::BIAS;
  const auto put = [&](void* vectors, auto eight) {
    write(static_cast<uint8_t*>(vectors) + 4 * lane, eight);
  };
  const uint8_t* at = lines + row * E::LINE_COLUMNS * E::BITS / 8;
  for (int column = 0; column < place.columns; column += 8) {
    Bytes steps[2];
    E::steps(at + column / E::LINE_COLUMNS * line_bytes, line_bytes, steps);
    UNROLLED for (int i = 0; i < 2; ++i) put(panel.codes[column / 4 + i], steps[i] + uint8_t{BIAS});
  }
  Eight scales{}, offsets{};
  for (int run = 0, known = -1; run < place.columns / RUN_WEIGHTS; ++run) {
    const int group = group_of(matrix, place.first_column + run * RUN_WEIGHTS);
    if (group != known) {
      const size_t first = size_t(known = group) * matrix.outputs + row;
      const uint64_t zeros = E::zeros(matrix.zeros + first * E::BITS / 8, matrix.zeros_less_one);
      scales = gather_scales(matrix, [&](int i) { return first + i; });
      offsets = E::offsets_of(zeros, scales) - scales * float{BIAS};
    }
    put(panel.scales[run], scales);
    put(panel.offsets[run], offsets);
  }
}

// It goes along the lines of one strip at a time, so that memory is read in long runs.
template <class E>
void multiply_transposed(const Product& product, int first_output, int end_output) {
  constexpr int ROW_BITS = E::LINE_COLUMNS * E::BITS, PANEL_BYTES = PANEL_ROWS * ROW_BITS / 8;
  const Matrix matrix = product.matrix;
  const size_t line_bytes = size_t(matrix.outputs) * ROW_BITS / 8;
  PanelStrip<RUN_WEIGHTS> panel;
  for (int column = 0; column < matrix.columns; column += STRIP_WEIGHTS) {
    const uint8_t* lines = matrix.data + column / E::LINE_COLUMNS * line_bytes;
    for (int output = first_output; output < end_output; output += PANEL_ROWS) {
      const PanelPlace place{output, lesser(PANEL_ROWS, end_output - output), column,
                             lesser(STRIP_WEIGHTS, matrix.columns - column)};
      if (const int passed = output * ROW_BITS / 8; passed % 64 == 0) {
        for (int line = 0; line < place.columns / E::LINE_COLUMNS; ++line) {
          prefetch(lines + line * line_bytes + passed, 128, PANEL_BYTES);
        }
      }
      for (int lane = 0; lane < PANEL_ROWS; lane += 8) {
        const int row = output + lesser(lane, place.outputs - 8);
        unpack_eight_rows<E>(matrix, place, row, lane, lines, line_bytes, panel);
      }
      multiply_integer_panel<Affine<E>::CLASS, RUN_WEIGHTS, true>(product, place, &panel);
    }
  }
}

template <class E>
constexpr QuantKernels TRANSPOSED_KERNELS = {multiply_transposed<E>, nullptr, true};

}  // namespace
}  // namespace headrace
