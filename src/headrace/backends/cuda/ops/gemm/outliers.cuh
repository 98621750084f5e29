// The rows between an MLP's two products, and an expert's results, which can pass float16's 65,504.
//
// A value from 2^16 to 2^24 is stored as one of float16's infinities and NaNs, whose ten spare bits
// hold it with bfloat16's precision. On the tensor cores it spoils every sum of its token, and that
// tells the second product to compute those sums again in float32. Rows in range cost one
// comparison. Anything larger becomes a true NaN, which fails the request.
#pragma once
#include "common.cuh"

constexpr u32 NOT_FINITE = 0x7c00, TRUE_NAN = 0x7fff;
constexpr u32 LEAST_OUTLIER = 0x4780;  // 2^16 in bfloat16

DEVICE bool fits_half(float x) { return fabsf(x) < 65520.0f; }

DEVICE half to_wide_half(float x) {
  if (fits_half(x)) return to_half(x);
  const u32 bits = __float_as_uint(x), rounded = ((bits & 0x7fffffffu) + 0x8000) >> 16;
  return (half)((bits >> 16 & 0x8000) | least(NOT_FINITE + rounded - LEAST_OUTLIER, TRUE_NAN));
}

DEVICE float from_wide_half(half x) {
  const u32 size = x & 0x7fff, bits = (x & 0x8000) | (size - NOT_FINITE + LEAST_OUTLIER);
  const float usual = to_float(x), outlier = __uint_as_float(bits << 16);
  return size - NOT_FINITE < TRUE_NAN - NOT_FINITE ? outlier : usual;
}

DEVICE uint2 to_wide_halves(float4 x) {
  return {to_wide_half(x.x) | (u32)to_wide_half(x.y) << 16,
          to_wide_half(x.z) | (u32)to_wide_half(x.w) << 16};
}

DEVICE float4 from_wide_halves(uint2 x) {
  return {from_wide_half((half)x.x), from_wide_half((half)(x.x >> 16)), from_wide_half((half)x.y),
          from_wide_half((half)(x.y >> 16))};
}

// By an outlier among its inputs, or by passing 65,504 while it was summed in float16.
DEVICE bool is_spoilt(float sum) { return !(fabsf(sum) < infinity()); }
