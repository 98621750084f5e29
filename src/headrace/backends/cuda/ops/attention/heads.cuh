// What every kind of attention does to a head that a warp holds, lane by lane.
#pragma once
#include "common.cuh"

// Whole turns come off in float64, where a late position loses no precision.
DEVICE float rotary_angle(int position, float frequency) {
  const double turns = (double)position * frequency * 0.15915494309189535;
  return 6.283185307179586f * (float)(turns - rint(turns));
}

template <bool WEIGHTED = true, int EACH>
DEVICE void normalise_head(float (&x)[EACH], const float* weights, float epsilon) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < EACH; ++i) squares += x[i] * x[i];
  const float gain = rsqrtf(lane_sum(squares) / (32 * EACH) + epsilon);
#pragma unroll
  for (int i = 0; i < EACH; ++i) x[i] *= WEIGHTED ? gain * weights[32 * i + lane()] : gain;
}

template <int EACH>
DEVICE void store_head(const float (&x)[EACH], half* to) {
#pragma unroll
  for (int i = 0; i < EACH; ++i) to[32 * i + lane()] = to_half(x[i]);
}

template <int EACH>
DEVICE void store_head(const float (&x)[EACH], signed char* to, float* scale) {
  u32 largest = 0;  // as bits, so that NaN wins and is not lost
#pragma unroll
  for (int i = 0; i < EACH; ++i) largest = most(largest, __float_as_uint(fabsf(x[i])));
  const float step = __uint_as_float(__reduce_max_sync(ALL_LANES, largest)) / 127;
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    to[32 * i + lane()] = step > 0 ? (signed char)rintf(x[i] / step) : 0;
  if (lane() == 0) *scale = step;
}
