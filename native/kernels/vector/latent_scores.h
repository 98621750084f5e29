// The scores of absorbed queries against a page of latents, which lie token by token.
#pragma once

#include "simd.h"

namespace headrace {
namespace {

// `tokens` is a multiple of four.
template <class T, int ROWS>
ALWAYS_INLINE void score_latents(const PageLayout& layout, const uint8_t* page,
                                 const float* const (&queries)[ROWS], int tokens,
                                 float (&scores)[ROWS][PAGE_TOKENS]) {
  constexpr int TOGETHER = LANES >= 16 ? 4 : 2;
  const int rank = layout.head_dim, width = layout.latent_width;
  const float* scales = reinterpret_cast<const float*>(page + layout.scales_offset);
  for (int token = 0; token < tokens; token += TOGETHER) {
    const T* entries = reinterpret_cast<const T*>(page) + token * width;
    Floats sums[ROWS][TOGETHER] = {};
    const auto add = [&](int first, int end, const float* own_scales) {
      for (int i = first; i < end; i += LANES) {
        UNROLLED for (int t = 0; t < TOGETHER; ++t) {
          Floats entry = load(entries + t * width + i);
          if (std::is_same_v<T, int8_t>) entry *= own_scales[token + t];
          UNROLLED for (int r = 0; r < ROWS; ++r) sums[r][t] += entry * load(queries[r] + i);
        }
      }
    };
    add(0, rank, scales + PAGE_TOKENS);
    add(rank, width, scales);
    UNROLLED for (int r = 0; r < ROWS; ++r) {
      UNROLLED for (int t = 0; t < TOGETHER; ++t) scores[r][token + t] = sum(sums[r][t]);
    }
  }
}

}  // namespace
}  // namespace headrace
