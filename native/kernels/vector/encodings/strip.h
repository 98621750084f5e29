// An integer encoding says how to unpack a strip of 256 weights:
//
//   weight = scale * (code - ZERO) + offset
//
// with one scale and offset for each GROUP (16 or 32) weights. It derives from `Codes` and has
//
//   static Bytes codes(Stored strip, int run);   signed codes of weights 32 * run and on
//   static Eight scales(Stored strip, int part); scales of groups 8 * part and on
//   static Eight offsets(Stored strip, int part);  only if it has offsets
//
// Block layouts are those of ggml, as the `gguf` package dequantises them.
#pragma once

#include "../simd.h"

namespace headrace {
namespace {

struct Stored {
  const uint8_t* data;
  const uint8_t* scales;
  const int8_t* grid;
  const Matrix* matrix;
  int row;
  int column;
};

template <int STRIP_BYTES, int GROUP_WEIGHTS, int LOWEST_CODE, int HIGHEST_CODE, int ZERO_CODE = 0>
struct Codes {
  static constexpr int BYTES = STRIP_BYTES;
  static constexpr int GROUP = GROUP_WEIGHTS;
  static constexpr int LOWEST = LOWEST_CODE;
  static constexpr int HIGHEST = HIGHEST_CODE;
  static constexpr int ZERO = ZERO_CODE;
  static constexpr int SCALE_BYTES = 0;  // per strip, where scales are stored apart
};

constexpr uint64_t each_byte(uint8_t value) { return value * uint64_t{0x0101010101010101}; }

// Eight fields of BITS bits (1, 2 or 4), lowest first, as eight bytes.
template <int BITS>
ALWAYS_INLINE uint64_t spread(uint64_t fields) {
  constexpr auto ones = [](int bits) { return (uint64_t{1} << bits) - 1; };
  fields = (fields | fields << (32 - 4 * BITS)) & ones(4 * BITS) * 0x0000000100000001;
  fields = (fields | fields << (16 - 2 * BITS)) & ones(2 * BITS) * 0x0001000100010001;
  return (fields | fields << (8 - BITS)) & each_byte(ones(BITS));
}

// The bytes byte_of(0) to byte_of(7), lowest first.
template <class ByteOf>
ALWAYS_INLINE uint64_t gather_bytes(ByteOf byte_of) {
  uint64_t bytes = 0;
  UNROLLED for (int i = 0; i < 8; ++i) bytes |= uint64_t{uint8_t(byte_of(i))} << 8 * i;
  return bytes;
}

}  // namespace
}  // namespace headrace
