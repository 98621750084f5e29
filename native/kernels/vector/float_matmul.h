// Matrix kernels for weights stored as floats of type T, on float32 inputs.
#pragma once

#include "brain_matmul.h"
#include "panel.h"

namespace headrace {
namespace {

constexpr int FLOAT_PANEL_TOKENS = 20;  // from here on, unpacking a panel pays
constexpr int FLOAT_PANEL_COLUMNS = 4096 / PANEL_ROWS;
constexpr int FLOAT_TILE_TOKENS = 6;
constexpr int FLOAT_ROW_TOKENS = LANES == 8 ? 2 : 4;  // as many as the registers hold sums for
static_assert(FLOAT_PANEL_COLUMNS % RUN_WEIGHTS == 0);

// Weights may be unaligned, so they are addressed as bytes.
template <class T>
ALWAYS_INLINE Floats load_weights(const uint8_t* row, int column, int count = LANES) {
  const uint8_t* at = row + size_t(column) * sizeof(T);
  if (count >= LANES) return widen(T{}, at);
  uint8_t padded[LANES * sizeof(T)] = {};
  std::memcpy(padded, at, count * sizeof(T));
  return widen(T{}, padded);
}

// What multiplies the loaded weights of the tile that holds (row, column).
template <class T>
ALWAYS_INLINE float tile_scale(const Matrix& matrix, int row, int column) {
  constexpr float UNIT = std::is_same_v<T, Quarter> ? QUARTER_SCALE : 1;
  if (!matrix.scales) return UNIT;
  const size_t across = (matrix.columns + matrix.tile_columns - 1) / matrix.tile_columns;
  const size_t tile = row / matrix.tile_rows * across + column / matrix.tile_columns;
  if (matrix.scale_type == QuantType::F32) return UNIT * read<float>(matrix.scales + 4 * tile);
  if (matrix.scale_type == QuantType::F16) return UNIT * half_at(matrix.scales + 2 * tile);
  const uint32_t bits = matrix.scale_type == QuantType::E8M0
                            ? uint32_t{matrix.scales[tile]} << 23
                            : uint32_t{read<uint16_t>(matrix.scales + 2 * tile)} << 16;
  return UNIT * read<float>(&bits);
}

template <class T, int TOKENS>
ALWAYS_INLINE void add_tile_products(const Matrix& matrix, const int (&outputs)[STREAMS],
                                     const Row* tokens, int first, int end,
                                     Floats (&totals)[STREAMS][TOKENS]) {
  // A lone token waits for memory, which delivers more when asked for many neighbouring lines.
  constexpr int STEP_BYTES = TOKENS > 1 || STREAMS == 1 || sizeof(T) == 1 ? 64
                             : sizeof(T) == 2                             ? 512
                                                                          : 256;
  constexpr int STEP = greater(2 * LANES, int(STEP_BYTES / sizeof(T)));
  constexpr int CHAINS = STREAMS > 1 ? 1 : 2;  // of sums, which hide each other's latency
  // Where each load takes a whole line, the processor's own prefetching is faster.
  constexpr bool PREFETCHES = TOKENS > 1 || LANES * sizeof(T) < 64;
  const uint8_t* rows[STREAMS];
  UNROLLED for (int r = 0; r < STREAMS; ++r) rows[r] = row_data(matrix, outputs[r]);
  Floats sums[CHAINS][STREAMS][TOKENS] = {};
  const auto add = [&](int chain, int column, int count) {
    Floats inputs[TOKENS];
    UNROLLED for (int t = 0; t < TOKENS; ++t) inputs[t] = load(tokens[t].floats + column);
    UNROLLED for (int r = 0; r < STREAMS; ++r) {
      const Floats weights = load_weights<T>(rows[r], column, count);
      UNROLLED for (int t = 0; t < TOKENS; ++t) sums[chain][r][t] += weights * inputs[t];
    }
  };
  int column = first;
  for (; column + STEP <= end; column += STEP) {
    if constexpr (PREFETCHES) {
      UNROLLED for (int r = 0; r < STREAMS; ++r) {
        prefetch(rows[r] + column * sizeof(T), Streams<STREAMS>::AHEAD_BYTES, STEP * sizeof(T));
      }
    }
    UNROLLED for (int i = 0; i < STEP; i += LANES) add(i / LANES % CHAINS, column + i, LANES);
  }
  for (int r = 0; r < STREAMS && column < end; ++r) {
    prefetch(rows[r] + column * sizeof(T), Streams<STREAMS>::AHEAD_BYTES,
             (end - column) * sizeof(T));
  }
  for (; column < end; column += LANES) add(0, column, end - column);
  UNROLLED for (int r = 0; r < STREAMS; ++r) {
    const float scale = tile_scale<T>(matrix, outputs[r], first);
    UNROLLED for (int t = 0; t < TOKENS; ++t) {
      totals[r][t] += (CHAINS > 1 ? sums[0][r][t] + sums[CHAINS - 1][r][t] : sums[0][r][t]) * scale;
    }
  }
}

template <class T>
FLATTENED void multiply_float_rows(const Product& product, int first_output, int end_output) {
  const Matrix& matrix = product.matrix;
  const int tile = matrix.scales ? matrix.tile_columns : matrix.columns;
  const Streams<STREAMS> streams(matrix, first_output, end_output);
  for (int step = 0; step < streams.length; ++step) {
    int outputs[STREAMS];
    UNROLLED for (int r = 0; r < STREAMS; ++r) outputs[r] = streams.row(r, step);
    for_row_tiles<FLOAT_ROW_TOKENS>(product.count, [&]<int TOKENS>(int token) {
      Floats totals[STREAMS][TOKENS] = {};
      for (int column = 0; column < matrix.columns; column += tile) {
        const int end = lesser(column + tile, matrix.columns);
        add_tile_products<T>(matrix, outputs, product.rows + token, column, end, totals);
      }
      for (int r = 0; r < STREAMS && streams.has(r, step); ++r) {
        for (int t = 0; t < TOKENS; ++t) deliver(product, token + t, outputs[r], sum(totals[r][t]));
      }
    });
  }
}

template <class T>
ALWAYS_INLINE void expand_columns(const Matrix& matrix, int row, int first_column, int columns,
                                  float factor, float* weights) {
  const uint8_t* data = row_data(matrix, row);
  for (int done = 0, count; done < columns; done += count) {
    const int column = first_column + done;
    count = columns - done;
    if (matrix.scales) count = lesser(count, matrix.tile_columns - column % matrix.tile_columns);
    const float scale = factor * tile_scale<T>(matrix, row, column);
    for_vectors(count, [&](int i, int lanes) {
      store(weights + done + i, load_weights<T>(data, column + i, lanes) * scale, lanes);
    });
  }
}

template <class T>
__attribute__((noinline)) void multiply_float_panel(const Product& product, PanelPlace place,
                                                    const float* panel) {
  for_row_tiles<FLOAT_TILE_TOKENS>(product.count, [&]<int TOKENS>(int first_token) {
    prefetch_share<T>(product, place, first_token, TOKENS);
    const float* inputs[TOKENS];
    UNROLLED for (int t = 0; t < TOKENS; ++t) {
      inputs[t] = product.rows[first_token + t].floats + place.first_column;
    }
    Floats sums[TOKENS][PANEL_VECTORS] = {};
    add_outer_products(sums, inputs, panel, PANEL_ROWS, place.columns);
    deliver(product, first_token, place, sums);
  });
}

template <class T>
void multiply_floats(const Product& product, int first_output, int end_output) {
  if (product.count < FLOAT_PANEL_TOKENS) {
    return multiply_float_rows<T>(product, first_output, end_output);
  }
  const Matrix& matrix = product.matrix;
#ifdef HEADRACE_AVX512
  if (std::is_same_v<T, Brain> && takes_pairs(matrix)) {
    return multiply_pairs(product, first_output, end_output);
  }
#endif
  alignas(64) float rows[LANES][FLOAT_PANEL_COLUMNS] = {};
  alignas(64) float panel[FLOAT_PANEL_COLUMNS][PANEL_ROWS];
  for_panels(matrix, first_output, end_output, FLOAT_PANEL_COLUMNS, [&](PanelPlace place) {
    for (int first = 0; first < PANEL_ROWS; first += LANES) {
      for (int i = 0; i < LANES; ++i) {
        const int row = place.first_output + lesser(first + i, place.outputs - 1);
        expand_columns<T>(matrix, row, place.first_column, place.columns, 1, rows[i]);
      }
      transpose(rows, sizeof rows[0], LANES, place.columns, &panel[0][first], sizeof panel[0]);
    }
    multiply_float_panel<T>(product, place, &panel[0][0]);
  });
}

template <class T>
void expand_floats(const Matrix& matrix, int row, float* weights) {
  expand_columns<T>(matrix, row, 0, matrix.columns, matrix.factor, weights);
}

template <class T>
constexpr QuantKernels FLOAT_KERNELS = {multiply_floats<T>, expand_floats<T>, false};

}  // namespace
}  // namespace headrace
