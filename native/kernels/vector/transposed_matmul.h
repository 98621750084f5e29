// Matrix kernels for integers that are stored transposed (see encodings/grouped.h). Neighbouring
// rows lie side by side, as they do in a panel, so even a lone token goes through panels.
#pragma once

#include "encodings/grouped.h"
#include "integer_matmul.h"

namespace headrace {
namespace {

template <class E>
constexpr int ROW_BITS = E::LINE_COLUMNS * E::BITS;  // of one line

template <class E>
ALWAYS_INLINE const uint8_t* transposed_at(const Matrix& matrix, int row, int column) {
  const size_t before = size_t(column / E::LINE_COLUMNS) * matrix.outputs + row;
  return matrix.data + before * ROW_BITS<E> / 8;
}

// Eight rows from `row` on, whose codes start `at`, become the panel's eight from `lane` on.
template <class E>
ALWAYS_INLINE void unpack_eight_rows(const Matrix& matrix, PanelPlace place, int row, int lane,
                                     const uint8_t* at, size_t line_bytes,
                                     PanelStrip<RUN_WEIGHTS>& panel) {
  const auto put = [&](void* vectors, const auto& eight) {
    std::memcpy(static_cast<uint8_t*>(vectors) + 4 * lane, &eight, sizeof eight);
  };
  UNROLLED for (int first = 0; first < STRIP_WEIGHTS; first += RUN_WEIGHTS) {
    if (first >= place.columns) break;
    UNROLLED for (int column = first; column < first + RUN_WEIGHTS; column += 8) {
      EightWords steps[2];
      E::steps(at + column / E::LINE_COLUMNS * line_bytes, line_bytes, steps);
      UNROLLED for (int i = 0; i < 2; ++i) put(panel.codes[place_of(column) / 4 + i], steps[i]);
    }
  }
  Eight scales{}, offsets{};
  for (int run = 0, known = -1; run < place.columns / RUN_WEIGHTS; ++run) {
    const int group = group_of(matrix, place.first_column + run * RUN_WEIGHTS);
    if (group != known) {
      const size_t first = size_t(known = group) * matrix.outputs + row;
      const uint64_t zeros = E::zeros(matrix.zeros + first * E::BITS / 8, matrix.zeros_less_one);
      scales = gather_scales(matrix, [&](int i) { return first + i; });
      offsets = E::offsets_of(zeros, scales) - scales * float{E::BIAS};
    }
    put(panel.scales[run], scales);
    put(panel.offsets[run], offsets);
  }
}

// Lines that are far apart evict each other from the caches, so a tile of them is first copied
// together. The outputs start and end at multiples of eight.
template <class E>
FLATTENED void multiply_transposed(const Product& product, int first_output, int end_output) {
  constexpr int TILE_ROWS = 128, LINE_BYTES = TILE_ROWS * ROW_BITS<E> / 8;
  const Matrix matrix = product.matrix;
  alignas(64) uint8_t tile[STRIP_WEIGHTS / E::LINE_COLUMNS][LINE_BYTES];
  PanelStrip<RUN_WEIGHTS> panel;
  for (int column = 0; column < matrix.columns; column += STRIP_WEIGHTS) {
    const int columns = lesser(STRIP_WEIGHTS, matrix.columns - column);
    for (int first = first_output; first < end_output; first += TILE_ROWS) {
      const int rows = lesser(TILE_ROWS, end_output - first);
      for (int line = 0; line < columns / E::LINE_COLUMNS; ++line) {
        const uint8_t* from = transposed_at<E>(matrix, first, column + line * E::LINE_COLUMNS);
        if (rows == TILE_ROWS) std::memcpy(tile[line], from, LINE_BYTES);
        else std::memcpy(tile[line], from, rows * ROW_BITS<E> / 8);
      }
      for (int done = 0; done < rows; done += PANEL_ROWS) {
        const PanelPlace place{first + done, lesser(PANEL_ROWS, rows - done), column, columns};
        // Each panel sends for its share of the next tile's lines.
        constexpr int EACH = STRIP_WEIGHTS / TILE_ROWS;
        const int end = lesser(columns, EACH * (done + PANEL_ROWS));
        for (int i = EACH * done; i < end; i += E::LINE_COLUMNS) {
          prefetch(transposed_at<E>(matrix, first, column + i), LINE_BYTES + 63, LINE_BYTES);
        }
        for (int lane = 0; lane < PANEL_ROWS; lane += 8) {
          const int row = done + lesser(lane, place.outputs - 8);
          const uint8_t* at = tile[0] + row * ROW_BITS<E> / 8;
          unpack_eight_rows<E>(matrix, place, first + row, lane, at, LINE_BYTES, panel);
        }
        multiply_integer_panel<E::CLASS, RUN_WEIGHTS, true>(product, place, &panel);
      }
    }
  }
}

// The row's seven neighbours are unpacked with it.
template <class E>
void expand_transposed(const Matrix& matrix, int row, float* weights) {
  const int lane = row % 8;
  const size_t line_bytes = size_t(matrix.outputs) * ROW_BITS<E> / 8;
  PanelStrip<RUN_WEIGHTS> panel;
  for (int column = 0; column < matrix.columns; column += STRIP_WEIGHTS) {
    const PanelPlace place{row, 1, column, lesser(STRIP_WEIGHTS, matrix.columns - column)};
    const uint8_t* at = transposed_at<E>(matrix, row - lane, column);
    unpack_eight_rows<E>(matrix, place, row - lane, 0, at, line_bytes, panel);
    const auto own = [&](const void* vectors) {
      return static_cast<const uint8_t*>(vectors) + 4 * lane;
    };
    for (int run = 0; run < place.columns / RUN_WEIGHTS; ++run) {
      int8_t codes[RUN_WEIGHTS];
      UNROLLED for (int i = 0; i < RUN_WEIGHTS; i += 4) {
        const uint32_t four = read<uint32_t>(own(panel.codes[place_of(run * RUN_WEIGHTS + i) / 4]));
        write(codes + i, four ^ uint32_t(each_byte(E::BIAS)));
      }
      const float scale = read<float>(own(panel.scales[run])) * matrix.factor;
      const float offset = read<float>(own(panel.offsets[run])) * matrix.factor + scale * E::BIAS;
      UNROLLED for (int i = 0; i < RUN_WEIGHTS; i += LANES) {
        store(weights + column + run * RUN_WEIGHTS + i, load(codes + i) * scale + offset);
      }
    }
  }
}

template <class E>
constexpr QuantKernels TRANSPOSED_KERNELS = {multiply_transposed<E>, expand_transposed<E>, true};

}  // namespace
}  // namespace headrace
