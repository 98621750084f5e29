// Panels of BF16 weights on AVX-512's products of BF16 pairs, for which the inputs are rounded too.
#pragma once

#include "panel.h"

#ifdef HEADRACE_AVX512
namespace headrace {
namespace {

constexpr int PANEL_PAIRS = 128;
constexpr int PAIR_TILE_TOKENS = 8;
constexpr int PAIR_BLOCK_TOKENS = 128;

// AMD's cores multiply pairs at twice the rate of float32, and Intel's gain nothing. Routers and
// other small matrices take too little time to be worth rounding.
bool takes_pairs(const Matrix& matrix) {
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd") && !matrix.scales &&
         lesser(matrix.outputs, matrix.columns) >= 512 && matrix.columns % (2 * LANES) == 0;
}

using Pairs = uint32_t[PANEL_PAIRS];
using PairPanel = Words[PANEL_PAIRS][PANEL_VECTORS];

// The variant also serves processors without these instructions, so only two functions have them.
#define WITH_PAIRS __attribute__((target("avx512bf16")))

WITH_PAIRS void round_to_pairs(const float* values, int count, Pairs& pairs) {
  for (int i = 0; i < count; i += 2 * LANES) {
    write(&pairs[i / 2], _mm512_cvtne2ps_pbh(load(values + i + LANES), load(values + i)));
  }
}

template <int TOKENS>
WITH_PAIRS void multiply_pair_tile(const Product& product, int first_token, PanelPlace place,
                                   const PairPanel& panel, const Pairs* inputs) {
  UNROLLED for (int t = 0; t < TOKENS; ++t) {
    const float* output = product.rows[first_token + t].output + product.offset;
    prefetch(output + place.first_output, 0, sizeof panel[0]);
  }
  Floats sums[TOKENS][PANEL_VECTORS] = {};
  for (int pair = 0; pair < place.columns / 2; ++pair) {
    UNROLLED for (int t = 0; t < TOKENS; ++t) {
      const __m512bh two = __m512bh(inputs[first_token + t][pair] + Words{});
      UNROLLED for (int v = 0; v < PANEL_VECTORS; ++v) {
        sums[t][v] = _mm512_dpbf16_ps(sums[t][v], __m512bh(panel[pair][v]), two);
      }
    }
  }
  deliver(product, first_token, place, sums);
}

// Some columns of at most PAIR_BLOCK_TOKENS inputs are rounded once, and meet every row.
void multiply_pair_columns(const Product& product, int first_output, int end_output, int column) {
  const Matrix& matrix = product.matrix;
  const int columns = lesser(2 * PANEL_PAIRS, matrix.columns - column);
  alignas(64) Pairs inputs[PAIR_BLOCK_TOKENS], rows[LANES];
  PairPanel panel;
  for (int t = 0; t < product.count; ++t)
    round_to_pairs(product.rows[t].floats + column, columns, inputs[t]);
  for (int output = first_output; output < end_output; output += PANEL_ROWS) {
    const PanelPlace place{output, lesser(PANEL_ROWS, end_output - output), column, columns};
    for (int v = 0; v < PANEL_VECTORS; ++v) {
      for (int i = 0; i < LANES; ++i) {
        const uint8_t* row = row_data(matrix, lesser(output + v * LANES + i, end_output - 1));
        for (int pair = 0; pair < columns / 2; pair += LANES) {
          write(&rows[i][pair], read<Words>(row + 2 * column + 4 * pair));
        }
      }
      transpose(rows, sizeof rows[0], LANES, columns / 2, &panel[0][v], sizeof panel[0]);
    }
    for_row_tiles<PAIR_TILE_TOKENS>(product.count, [&]<int TOKENS>(int first_token) {
      prefetch_share<Brain>(product, place, first_token, TOKENS);
      multiply_pair_tile<TOKENS>(product, first_token, place, panel, inputs);
    });
  }
}

void multiply_pairs(const Product& product, int first_output, int end_output) {
  for (int first = 0; first < product.count; first += PAIR_BLOCK_TOKENS) {
    Product block = product;
    block.rows += first;
    block.count = lesser(PAIR_BLOCK_TOKENS, product.count - first);
    for (int column = 0; column < product.matrix.columns; column += 2 * PANEL_PAIRS) {
      multiply_pair_columns(block, first_output, end_output, column);
    }
  }
}

}  // namespace
}  // namespace headrace
#endif
