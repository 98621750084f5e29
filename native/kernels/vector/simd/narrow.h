// 128-bit vectors: portable code, with NEON's own instructions where HEADRACE_NEON is defined.
// This file describes the interface that x86.h shares.
#pragma once

#ifdef HEADRACE_NEON
#include <arm_neon.h>
#endif

#include "common.h"

namespace headrace {
namespace {

typedef int16_t SignedShorts __attribute__((vector_size(16)));
typedef uint16_t FourShorts __attribute__((vector_size(8)));

// Floats: `widen` loads LANES values of the type of its first argument.

ALWAYS_INLINE Floats from_halves(FourShorts halves) {
#ifdef HEADRACE_NEON
  return vcvt_f32_f16(vreinterpret_f16_u16(halves));
#else
  const Words bits = __builtin_convertvector(halves, Words);
  const Words moved = (bits & 0x7FFF) << 13;
  const Words exponent = bits & 0x7C00;
  // Arithmetic on subnormal floats is slow, so subnormal halves go by way of a normal one.
  const Words subnormal = Words(Floats(moved + (113 << 23)) - 0x1p-14f);
  const Words normal = exponent == 0x7C00 ? moved | 0x7F800000 : moved + (112 << 23);
  return Floats((exponent == 0 ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
}

ALWAYS_INLINE void store_halves(void* at, Floats values) {
#ifdef HEADRACE_NEON
  write(at, vcvt_f16_f32(values));
#else
  const Words magnitude = Words(values) & 0x7FFFFFFF;
  // Adding a half leaves a subnormal's rounded digits at the bottom of the float.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - (126 << 23);
  const Words normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const Words beyond = magnitude > 0x7F800000 ? Words{} + 0x7E00 : Words{} + 0x7C00;
  const Words finite = magnitude < (113 << 23) ? subnormal : normal;
  const Words bits = (magnitude < (143 << 23) ? finite : beyond) | (Words(values) >> 16 & 0x8000);
  write(at, __builtin_convertvector(bits, FourShorts));
#endif
}

ALWAYS_INLINE Ints signed_bytes(const void* at) {
  return Ints(read<uint32_t>(at) * Words{1 << 24, 1 << 16, 1 << 8, 1}) >> 24;
}

ALWAYS_INLINE Floats widen(Half, const void* at) { return from_halves(read<FourShorts>(at)); }
ALWAYS_INLINE Floats widen(Brain, const void* at) {
  return Floats(__builtin_convertvector(read<FourShorts>(at), Words) << 16);
}
ALWAYS_INLINE Floats widen(Quarter, const void* at) {
  return from_halves(__builtin_convertvector(Words(signed_bytes(at)) << 7 & 0xBF80, FourShorts));
}
ALWAYS_INLINE Floats widen(int8_t, const void* at) {
  return __builtin_convertvector(signed_bytes(at), Floats);
}

ALWAYS_INLINE float half_at(const void* at) {
  return from_halves(FourShorts{read<uint16_t>(at)})[0];
}

// Eight: eight floats, usually one for each run of a strip.

using Eight = Pair<Floats>;

// The word's eight signed bytes, lowest first.
ALWAYS_INLINE Eight eight_bytes(uint64_t bytes) {
  const uint32_t low = uint32_t(bytes), high = uint32_t(bytes >> 32);
  return {widen(int8_t{}, &low), widen(int8_t{}, &high)};
}

ALWAYS_INLINE Eight eight_halves(EightShorts halves) {
  return {from_halves(__builtin_shufflevector(halves, halves, 0, 1, 2, 3)),
          from_halves(__builtin_shufflevector(halves, halves, 4, 5, 6, 7))};
}

ALWAYS_INLINE Eight eight_brains(EightShorts brains) {
  const auto [low, high] = interleave<uint16_t>(EightShorts{}, brains);
  return {Floats(low), Floats(high)};
}

// The shorts at eight even, ascending offsets into BYTES bytes. Any four of them that follow each
// other lie within 128 bytes.
template <int BYTES, class OffsetOf>
ALWAYS_INLINE EightShorts gather_shorts(const uint8_t* at, OffsetOf offset_of) {
  return vector_of<EightShorts>([&](int i) { return read<uint16_t>(at + offset_of(i)); });
}

ALWAYS_INLINE float sum_of(Eight values) {
  const Floats four = values.low + values.high;
  return (four[0] + four[2]) + (four[1] + four[3]);
}

// Sixteen: a float for each group of a strip.

using Sixteen = Pair<Eight>;

// Of signed bytes.
ALWAYS_INLINE Sixteen sixteen_bytes(Piece bytes) {
  const auto eight = [](Piece doubled) {
    const auto [low, high] = interleave<uint16_t>(doubled, doubled);
    return Eight{__builtin_convertvector(Ints(low) >> 24, Floats),
                 __builtin_convertvector(Ints(high) >> 24, Floats)};
  };
  const auto [low, high] = interleave<uint8_t>(bytes, bytes);
  return {eight(low), eight(high)};
}

ALWAYS_INLINE Sixteen sixteen_quarters(Piece bytes) {
  const auto eight = [](Piece raised) {
    return eight_halves(EightShorts(SignedShorts(raised) >> 1) & 0xBF80);
  };
  const auto [low, high] = interleave<uint8_t>(Piece{}, bytes);
  return {eight(low), eight(high)};
}

ALWAYS_INLINE Sixteen each_twice(Eight values) {
  return {interleave<uint32_t>(values.low, values.low),
          interleave<uint32_t>(values.high, values.high)};
}

ALWAYS_INLINE float sum_of(Sixteen values) { return sum_of(values.low + values.high); }

// Bytes: a piece for each band of a part. Here that is one.

ALWAYS_INLINE Bytes in_each_piece(Piece piece) { return piece; }

// Each piece of `table` is indexed by the same piece of `indices`.
ALWAYS_INLINE Bytes shuffle(Bytes table, Bytes indices) {
#ifdef HEADRACE_NEON
  return vqtbl1q_u8(table, indices);
#else
  uint8_t entries[sizeof(Bytes)], found[sizeof(Bytes)];
  write(entries, table);
  write(found, indices);
  for (uint8_t& entry : found) entry = entries[entry];
  return read<Bytes>(found);
#endif
}

// For each band of the part, the piece at offset_of(band). From band to band the offsets rise
// evenly, or only from the second to the third.
template <class OffsetOf>
ALWAYS_INLINE Bytes pieces(const uint8_t* at, int part, OffsetOf offset_of) {
  return read<Bytes>(at + offset_of(part));
}

// The same, for bands of two pieces each that follow each other.
ALWAYS_INLINE Pair<Bytes> piece_pairs(const uint8_t* at, int part) {
  return {read<Bytes>(at + 32 * part), read<Bytes>(at + 32 * part + 16)};
}

// Each of these reads as many values as fill its result.

ALWAYS_INLINE Shorts widen_bytes(const uint8_t* at) {
  return Shorts(interleave<uint8_t>(Bytes(TwoOctets{read<uint64_t>(at)}), Bytes{}).low);
}

ALWAYS_INLINE Words each_word_twice(const uint8_t* at) {
  const Words words = Words(TwoOctets{read<uint64_t>(at)});
  return interleave<uint32_t>(words, words).low;
}

// COPIES is 4 or 8.
template <int COPIES>
ALWAYS_INLINE Shorts repeat_shorts(const uint8_t* at) {
  if constexpr (COPIES == 8) return Shorts{} + read<uint16_t>(at);
  const Shorts two = Shorts(Words{read<uint32_t>(at)}), four = interleave<uint16_t>(two, two).low;
  return interleave<uint32_t>(four, four).low;
}

template <class OctetOf>
ALWAYS_INLINE Bytes gather_octets(OctetOf octet_of) {
  return Bytes(vector_of<TwoOctets>(octet_of));
}

template <class WordOf>
ALWAYS_INLINE Bytes gather_words(WordOf word_of) {
  return Bytes(vector_of<Words>(word_of));
}

// In each piece, eight copies of its byte `first`, then eight of its byte `second`.
ALWAYS_INLINE Bytes fill_octets(Bytes bytes, int first, int second) {
#ifdef HEADRACE_NEON
  return shuffle(bytes, Bytes(TwoOctets{each_byte(first), each_byte(second)}));
#else
  return Bytes(TwoOctets{each_byte(bytes[first]), each_byte(bytes[second])});
#endif
}

// Each piece has a short below 256 for each octet of its band. They fill the octets of one group.
ALWAYS_INLINE Bytes over_octets(Shorts shorts, int group) {
#ifdef HEADRACE_NEON
  return fill_octets(Bytes(shorts), 4 * group, 4 * group + 2);
#else
  const auto doubled = interleave<uint16_t>(shorts | shorts << 8, shorts | shorts << 8);
  const Shorts run = group < 2 ? doubled.low : doubled.high;
  const auto [early, late] = interleave<uint32_t>(run, run);
  return Bytes(group % 2 ? late : early);
#endif
}

// `octets` has eight copies of a byte in each octet, and byte i follows bit i of it.
ALWAYS_INLINE Bytes where_bits(Bytes octets, uint8_t value) {
  const Bytes own = Bytes(TwoOctets{} + OWN_BITS);
  return Bytes((octets & own) == own) & value;
}

// Likewise: base - value where the bit is set, and else base + value.
ALWAYS_INLINE Bytes add_with_signs(uint8_t base, Bytes values, Bytes signs) {
  const Bytes masks = where_bits(signs, 0xFF);
  return (values ^ masks) - masks + base;
}

// Bytes of the piece that four words `stride` bytes apart make.
ALWAYS_INLINE void shuffle_words(const uint8_t* at, size_t stride, const uint8_t* indices,
                                 EightWords& out) {
  const Bytes words = gather_words([&](int i) { return read<uint32_t>(at + i * stride); });
  write(&out, Pair<Bytes>{shuffle(words, read<Bytes>(indices)),
                          shuffle(words, read<Bytes>(indices + 16))});
}

// 32 scaled floats, rounded to the nearest signed byte.
ALWAYS_INLINE Pair<Piece> round_to_bytes(const float* values, float scale) {
  uint8_t bytes[RUN_WEIGHTS];
  // Adding 1.5 * 2^23 leaves the rounded integer at the bottom of the float.
  for (int i = 0; i < RUN_WEIGHTS; ++i) {
    const float shifted = values[i] * scale + 0x1.8p23f;
    bytes[i] = uint8_t(read<uint32_t>(&shifted));
  }
  return read<Pair<Piece>>(bytes);
}

// Integer dot products of weight codes and signed inputs, four to a lane.

// Tokens that share one pass over a panel of weights.
constexpr int TILE_TOKENS = 4;

// What must be added to codes in this range before a dot product.
constexpr int code_bias(int, int) { return 0; }

// Biased ranges of one class use the same instructions.
constexpr int code_class(int, int) { return 0; }

ALWAYS_INLINE Ints add_dots(Ints sums, Bytes codes, Bytes inputs) {
#ifdef HEADRACE_NEON
  return vdotq_s32(sums, int8x16_t(codes), int8x16_t(inputs));
#else
  const auto even = [](Bytes bytes) { return SignedShorts(Shorts(bytes) << 8) >> 8; };
  const auto odd = [](Bytes bytes) { return SignedShorts(bytes) >> 8; };
  const Ints pairs = Ints(even(codes) * even(inputs) + odd(codes) * odd(inputs));
  return sums + (Ints(Words(pairs) << 16) >> 16) + (pairs >> 16);
#endif
}

// The sums of the lanes of four vectors.
template <class IntsOf>
ALWAYS_INLINE Floats four_sums(IntsOf ints_of) {
  const auto add_neighbours = [](Ints a, Ints b) -> Ints {
#ifdef HEADRACE_NEON
    return vpaddq_s32(a, b);
#else
    const auto [even, odd] = deinterleave(a, b);
    return even + odd;
#endif
  };
  const Ints early = add_neighbours(ints_of(0), ints_of(1));
  const Ints late = add_neighbours(ints_of(2), ints_of(3));
  return __builtin_convertvector(add_neighbours(early, late), Floats);
}

ALWAYS_INLINE Ints add_group(Ints sums, const Part (&codes)[PARTS], const int8_t* inputs, int i) {
  return add_dots(sums, codes[i / 4].groups[i % 4], read<Bytes>(inputs + 16 * i));
}

// The dot product of each run of a strip.
template <int>
ALWAYS_INLINE Eight run_dots(const Part (&codes)[PARTS], const int8_t* inputs) {
  const auto four = [&](int first) {
    return four_sums([&](int i) {
      const int group = 2 * (first + i);
      return add_group(add_group(Ints{}, codes, inputs, group), codes, inputs, group + 1);
    });
  };
  return {four(0), four(4)};
}

// And of each group.
template <int>
ALWAYS_INLINE Sixteen group_dots(const Part (&codes)[PARTS], const int8_t* inputs) {
  const auto four = [&](int first) {
    return four_sums([&](int i) { return add_group(Ints{}, codes, inputs, first + i); });
  };
  return {{four(0), four(4)}, {four(8), four(12)}};
}

// The sum of at most eight steps, counted from 0.
template <int>
struct DotSums {
  Ints sums{};

  ALWAYS_INLINE void add(int, Ints codes, Ints inputs) {
    sums = add_dots(sums, Bytes(codes), Bytes(inputs));
  }
  ALWAYS_INLINE Floats total(int) const { return __builtin_convertvector(sums, Floats); }
};

// Transposes LANES x LANES four-byte words. Strides are in bytes.
ALWAYS_INLINE void transpose_square(const uint8_t* from, size_t from_stride, uint8_t* to,
                                    size_t to_stride) {
  Bytes rows[4];
  UNROLLED for (int i = 0; i < 4; ++i) rows[i] = read<Bytes>(from + i * from_stride);
  transpose_pieces(rows, to, to_stride);
}

}  // namespace
}  // namespace headrace
