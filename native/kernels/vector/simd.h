// The vector abstraction that all kernels are written in, and what is built on it.
#pragma once

#if defined(HEADRACE_AVX2) || defined(HEADRACE_AVX512)
#include "simd/x86.h"
#else
#include "simd/narrow.h"
#endif

namespace headrace {
namespace {

constexpr float NEGATIVE_INFINITY = -__builtin_inff();

ALWAYS_INLINE Floats widen(float, const void* at) { return read<Floats>(at); }

// Loads `count` values, and zeros for any other lanes.
template <class T>
ALWAYS_INLINE Floats load(const T* at, int count = LANES) {
  if (count >= LANES) return widen(T{}, at);
  T padded[LANES] = {};
  std::memcpy(padded, static_cast<const void*>(at), count * sizeof(T));
  return widen(T{}, padded);
}

ALWAYS_INLINE void store(float* at, Floats values, int count = LANES) {
  if (count >= LANES) return write(at, values);
  std::memcpy(at, &values, count * sizeof(float));
}

// Calls body(first, lanes) for each vector of `count` values.
template <class Body>
ALWAYS_INLINE void for_vectors(int count, Body body) {
  int first = 0;
  for (; first + LANES <= count; first += LANES) body(first, LANES);
  if (first < count) body(first, count - first);
}

template <class V, class Combine>
ALWAYS_INLINE auto fold(V values, Combine combine) {
  if constexpr (sizeof(V) == 64) {
    return fold(combine(__builtin_shufflevector(values, values, 0, 1, 2, 3, 4, 5, 6, 7),
                        __builtin_shufflevector(values, values, 8, 9, 10, 11, 12, 13, 14, 15)),
                combine);
  } else if constexpr (sizeof(V) == 32) {
    return fold(combine(__builtin_shufflevector(values, values, 0, 1, 2, 3),
                        __builtin_shufflevector(values, values, 4, 5, 6, 7)),
                combine);
  } else {
    const V two = combine(values, __builtin_shufflevector(values, values, 2, 3, 0, 1));
    return combine(two, __builtin_shufflevector(two, two, 1, 0, 3, 2))[0];
  }
}

constexpr auto greater = [](auto a, auto b) { return a > b ? a : b; };

ALWAYS_INLINE float sum(Floats values) {
  return fold(values, [](auto a, auto b) { return a + b; });
}

ALWAYS_INLINE Ints lane_numbers() {
  static constexpr int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(NUMBERS);
}

// Within 3e-7 of exp. Results below e^-64 are 0, which keeps products clear of slow subnormals.
ALWAYS_INLINE Floats exponential(Floats x) {
  constexpr float ROUNDER = 0x1.8p23f, LOG2_E = 1.44269504f;
  constexpr float LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;
  x = splat(88) < x ? splat(88) : x;
  const Floats shifted = x * LOG2_E + ROUNDER;
  const Floats doublings = shifted - ROUNDER;
  const Floats rest = x - doublings * LN2_HIGH - doublings * LN2_LOW;
  Floats series = rest * (1.f / 720) + 1.f / 120;
  series = ((series * rest + 1.f / 24) * rest + 1.f / 6) * rest + 0.5f;
  series = (series * rest + 1) * rest + 1;
  return x < -64 ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

ALWAYS_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

ALWAYS_INLINE void prefetch(const void* at, size_t ahead, size_t bytes) {
  // The address may lie past the end of the data, so it is not formed as a pointer into it.
  const uintptr_t start = reinterpret_cast<uintptr_t>(at) + ahead;
  for (size_t i = 0; i < bytes; i += 64) __builtin_prefetch(reinterpret_cast<void*>(start + i));
}

// Transposes rows x words four-byte words; both are multiples of LANES. Strides are in bytes.
ALWAYS_INLINE void transpose(const void* from, size_t from_stride, int rows, int words, void* to,
                             size_t to_stride) {
  for (int row = 0; row < rows; row += LANES) {
    for (int word = 0; word < words; word += LANES) {
      transpose_square(static_cast<const uint8_t*>(from) + row * from_stride + 4 * word,
                       from_stride, static_cast<uint8_t*>(to) + word * to_stride + 4 * row,
                       to_stride);
    }
  }
}

// sums[r][v] += the sum over i < depth of left[r][i] * right[i * stride + v * LANES ...].
// If there is an `ahead`, as many bytes as it reads of `right` are prefetched from there.
template <int ROWS, int VECTORS, class T>
ALWAYS_INLINE void add_outer_products(Floats (&sums)[ROWS][VECTORS], const float* const* left,
                                      const T* right, size_t stride, int depth,
                                      const T* ahead = nullptr) {
  constexpr size_t STEP_BYTES = VECTORS * LANES * sizeof(T);
#pragma GCC unroll 4
  for (int i = 0; i < depth; ++i, right += stride) {
    if (ahead) prefetch(ahead, i * STEP_BYTES, STEP_BYTES);
    Floats columns[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; ++v) columns[v] = load(right + v * LANES);
    UNROLLED for (int r = 0; r < ROWS; ++r) {
      UNROLLED for (int v = 0; v < VECTORS; ++v) sums[r][v] += left[r][i] * columns[v];
    }
  }
}

// Covers `count` rows with calls body.operator()<N>(first) on N rows each: MOST, then the rest.
template <int MOST, class Body>
ALWAYS_INLINE void for_row_tiles(int count, Body body, int first = 0) {
  for (; first + MOST <= count; first += MOST) body.template operator()<MOST>(first);
  if constexpr (MOST > 1) for_row_tiles<MOST - 1>(count, body, first);
}

}  // namespace
}  // namespace headrace
