#include "paged.h"

#include <cmath>

namespace headrace {

float round_to_int8(const Kernels& kernels, const float* values, int count, uint8_t* codes,
                    size_t stride) {
  float magnitudes[MOST_HEAD_DIM] = {};
  for (int i = 0; i < count; ++i) magnitudes[i] = std::abs(values[i]);
  const float largest = kernels.peak(magnitudes, count);
  const float inverse = largest > 1e-30f ? 127 / largest : 0;
  for (int i = 0; i < count; ++i) codes[i * stride] = uint8_t(std::lrint(values[i] * inverse));
  return largest / 127;
}

void merge_segments(const Kernels& kernels, const float* partials, int segments, int stride,
                    int mass_at, std::span<float> out) {
  float masses[MOST_SEGMENTS] = {}, total = 0;
  for (int i = 0; i < segments; ++i) masses[i] = partials[i * stride + mass_at];
  kernels.exponentials(masses, segments, kernels.peak(masses, segments), 1, masses);
  for (int i = 0; i < segments; ++i) total += masses[i];
  std::ranges::fill(out, 0.f);
  for (int i = 0; i < segments; ++i) {
    kernels.add_scaled(partials + i * stride, masses[i] / total, int(out.size()), out.data());
  }
}

}  // namespace headrace
