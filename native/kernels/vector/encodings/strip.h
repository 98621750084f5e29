// An integer encoding says how to unpack a strip of 256 weights:
//
//   weight = scale * (code - ZERO) + offset
//
// with one scale and offset for each GROUP (16 or 32) weights. It derives from `Codes` and has
//
//   static Part codes(Stored strip, int part);     with BIAS added; simd/common.h has their order
//   static PerGroup<GROUP> scales(Stored strip);
//   static PerGroup<GROUP> offsets(Stored strip);  only if it has offsets
//
// It may have an `Unpacked` of its own for a few tokens, like integer_matmul.h's `UnpackedStrip`.
//
// A grid's indices are written well before they are used, since reading
// them back at once stalls. Such an encoding has INDICES of them, finds them in `Stored`, and has
//
//   static Shorts indices(Stored strip, int vector);
//
// Block layouts are those of ggml, as the `gguf` package dequantises them.
#pragma once

#include "../simd.h"

namespace headrace {
namespace {

struct Stored {
  const uint8_t* data;
  const uint8_t* scales;
  const Codebook* codebook;
  const Matrix* matrix;
  int row;
  int column;
  const uint16_t* indices = nullptr;
};

template <int GROUP>
using PerGroup = std::conditional_t<GROUP == 32, Eight, Sixteen>;

template <int STRIP_BYTES, int GROUP_WEIGHTS, int LOWEST_CODE, int HIGHEST_CODE, int ZERO_CODE = 0>
struct Codes {
  static constexpr int BYTES = STRIP_BYTES;
  static constexpr int GROUP = GROUP_WEIGHTS;
  static constexpr uint8_t BIAS = code_bias(LOWEST_CODE, HIGHEST_CODE);
  static constexpr int CLASS = code_class(LOWEST_CODE + BIAS, HIGHEST_CODE + BIAS);
  static constexpr int ZERO = ZERO_CODE;
  static constexpr bool MAY_BE_PARTIAL = true;  // at the end of a row
  static constexpr int INDICES = 0;
  static constexpr int SCALE_BYTES = 0;  // per strip, where scales are stored apart
};

template <int BYTES, int GROUP, int LOWEST, int HIGHEST, int ZERO = 0>
struct OneBlock : Codes<BYTES, GROUP, LOWEST, HIGHEST, ZERO> {
  static constexpr bool MAY_BE_PARTIAL = false;
};

template <class GroupOf>
ALWAYS_INLINE Part part_of(GroupOf group_of) {
  return {group_of(0), group_of(1), group_of(2), group_of(3)};
}

ALWAYS_INLINE Part part_of(Pair<Bytes> early_run, Pair<Bytes> late_run) {
  return {early_run.low, early_run.high, late_run.low, late_run.high};
}

// These leave the bits of neighbouring bytes behind, for `field` to drop.
ALWAYS_INLINE Bytes shift_down(Bytes bytes, int bits) { return Bytes(Words(bytes) >> bits); }

template <class BitsOf>
ALWAYS_INLINE Bytes shift_bands_down(Bytes bytes, int part, BitsOf bits_of) {
  const Words bits = vector_of<Words>([&](int i) { return bits_of(part * PIECES + i / 4); });
  return Bytes(Words(bytes) >> bits);
}

// `bits` bits of each byte, moved from bit `from` to bit `to`.
ALWAYS_INLINE Bytes field(Bytes bytes, int from, int bits, int to = 0) {
  const Bytes moved =
      from >= to ? shift_down(bytes, from - to) : Bytes(Words(bytes) << (to - from));
  const uint8_t mask = ((1 << bits) - 1) << to;
  return moved & mask;
}

// The low nibbles of each T, then its high nibbles.
template <class T>
ALWAYS_INLINE Pair<Bytes> nibbles_by(Bytes bytes) {
  return interleave<T>(field(bytes, 0, 4), field(bytes, 4, 4));
}

// The lowest two bits of each byte of a T, then the next two, and so on. U is twice as wide.
template <class T, class U>
ALWAYS_INLINE Part bit_pairs_by(Bytes bytes) {
  const auto [early, late] = interleave<T>(bytes, shift_down(bytes, 2));
  const Part mixed =
      part_of(interleave<U>(early, shift_down(early, 4)), interleave<U>(late, shift_down(late, 4)));
  return part_of([&](int group) { return field(mixed.groups[group], 0, 2); });
}

// Entries of a table of 16, with `bias` added.
ALWAYS_INLINE Part look_up(const void* table, uint8_t bias, Part indices) {
  const Bytes entries = in_each_piece(read<Piece>(table) + bias);
  return part_of([&](int group) { return shuffle(entries, indices.groups[group]); });
}

// The low nibble and then the high nibble of each of eight bytes.
ALWAYS_INLINE Piece sixteen_nibbles(const uint8_t* at) {
  const TwoOctets packed{read<uint64_t>(at)};
  return interleave<uint8_t>(Piece(packed), Piece(packed >> 4)).low & 15;
}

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
