// Kernels over one row of floats; kernels.h says what each computes. Outputs may be inputs.
#pragma once

#include "simd.h"

namespace headrace {
namespace {

void normalise(const float* values, const float* weights, int count, float epsilon, float* out) {
  Floats squares{};
  for_vectors(count, [&](int i, int lanes) {
    const Floats x = load(values + i, lanes);
    squares += x * x;
  });
  const float scale = 1 / __builtin_sqrtf(sum(squares) / count + epsilon);
  for_vectors(count, [&](int i, int lanes) {
    store(out + i, load(values + i, lanes) * scale * load(weights + i, lanes), lanes);
  });
}

void silu_gate(const float* gate, const float* values, int count, float* out) {
  for_vectors(count, [&](int i, int lanes) {
    const Floats x = load(gate + i, lanes);
    store(out + i, x * sigmoid(x) * load(values + i, lanes), lanes);
  });
}

// GELU's tanh form, since (1 + tanh(y)) / 2 = sigmoid(2y).
void gelu_gate(const float* gate, const float* values, int count, float* out) {
  for_vectors(count, [&](int i, int lanes) {
    const Floats x = load(gate + i, lanes);
    const Floats doubled = 1.5957691216f * x * (1 + 0.044715f * x * x);
    store(out + i, x * sigmoid(doubled) * load(values + i, lanes), lanes);
  });
}

void sigmoid_gate(const float* gate, const float* values, int count, float* out) {
  for_vectors(count, [&](int i, int lanes) {
    store(out + i, sigmoid(load(gate + i, lanes)) * load(values + i, lanes), lanes);
  });
}

void add_scaled(const float* values, float scale, int count, float* sums) {
  for_vectors(count, [&](int i, int lanes) {
    store(sums + i, load(sums + i, lanes) + load(values + i, lanes) * scale, lanes);
  });
}

float peak(const float* values, int count) {
  Floats peaks = splat(NEGATIVE_INFINITY);
  Ints unordered{};
  for_vectors(count, [&](int i, int lanes) {
    const Floats x = lane_numbers() < lanes ? load(values + i, lanes) : splat(NEGATIVE_INFINITY);
    peaks = greater(peaks, x);
    unordered |= x != x;
  });
  return fold(-unordered, greater) ? __builtin_nanf("") : fold(peaks, greater);
}

void exponentials(const float* values, int count, float peak, float scale, float* out) {
  for_vectors(count, [&](int i, int lanes) {
    store(out + i, exponential((load(values + i, lanes) - peak) * scale), lanes);
  });
}

void to_halves(const float* values, int count, uint16_t* halves) {
  for_vectors(count, [&](int i, int lanes) {
    uint16_t converted[LANES];
    store_halves(converted, load(values + i, lanes));
    std::memcpy(halves + i, converted, lanes * sizeof *halves);
  });
}

void convolve(const float* const* inputs, const float* weights, size_t stride, int taps, int count,
              float* out) {
  for_vectors(count, [&](int i, int lanes) {
    Floats x{};
    for (int tap = 0; tap < taps; ++tap) {
      x += load(inputs[tap] + i, lanes) * load(weights + tap * stride + i, lanes);
    }
    store(out + i, x * sigmoid(x), lanes);
  });
}

}  // namespace
}  // namespace headrace
