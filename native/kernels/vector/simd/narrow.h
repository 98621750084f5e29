// 128-bit vectors: portable code, with NEON's own instructions where HEADRACE_NEON is defined.
// This file describes the interface that x86.h shares.
#pragma once

#ifdef HEADRACE_NEON
#include <arm_neon.h>
#endif

#include "common.h"

namespace headrace {
namespace {

typedef uint8_t Sixteen __attribute__((vector_size(16)));
typedef int16_t Shorts __attribute__((vector_size(16)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(16)));
typedef uint64_t Octets __attribute__((vector_size(16)));
typedef uint16_t FourShorts __attribute__((vector_size(8)));

// Two vectors used as one of twice the width.
template <class V>
struct Pair {
  V low, high;
};

#define PAIR_OPERATOR(OP)                                   \
  template <class V>                                        \
  ALWAYS_INLINE Pair<V> operator OP(Pair<V> a, Pair<V> b) { \
    return {a.low OP b.low, a.high OP b.high};              \
  }                                                         \
  template <class V, class Scalar>                          \
  ALWAYS_INLINE Pair<V> operator OP(Pair<V> a, Scalar b) {  \
    return {a.low OP b, a.high OP b};                       \
  }
PAIR_OPERATOR(+)
PAIR_OPERATOR(-)
PAIR_OPERATOR(*)
PAIR_OPERATOR(&)
PAIR_OPERATOR(|)
PAIR_OPERATOR(^)
#undef PAIR_OPERATOR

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

ALWAYS_INLINE Eight eight_halves(const uint8_t* at, int stride) {
  const auto half = [&](int i) { return read<uint16_t>(at + i * stride); };
  return {from_halves(FourShorts{half(0), half(1), half(2), half(3)}),
          from_halves(FourShorts{half(4), half(5), half(6), half(7)})};
}

ALWAYS_INLINE Eight eight_brains(const uint8_t* at) {
  return {widen(Brain{}, at), widen(Brain{}, at + 8)};
}

ALWAYS_INLINE Eight eight_quarters(const uint8_t* at) {
  return {widen(Quarter{}, at), widen(Quarter{}, at + 4)};
}

ALWAYS_INLINE Eight four_of_each(const float* pair) { return {splat(pair[0]), splat(pair[1])}; }

ALWAYS_INLINE float sum_of_eight(Eight values) {
  const Floats four = values.low + values.high;
  return (four[0] + four[2]) + (four[1] + four[3]);
}

// Bytes: the 32 codes of a run.

using Bytes = Pair<Sixteen>;

// `bits` bits of each byte, moved from bit `from` to bit `to`.
ALWAYS_INLINE Bytes field(Bytes bytes, int from, int bits, int to = 0) {
  const auto moved = [&](Sixteen half) {
    const UnsignedShorts shorts = UnsignedShorts(half);
    return Sixteen(from >= to ? shorts >> (from - to) : shorts << (to - from));
  };
  return Bytes{moved(bytes.low), moved(bytes.high)} & uint8_t(((1 << bits) - 1) << to);
}

// The low nibbles of 16 bytes, then their high nibbles.
ALWAYS_INLINE Bytes split_nibbles(const uint8_t* at) {
  const Sixteen packed = read<Sixteen>(at);
  return {packed & 15, packed >> 4};
}

// The low and then the high nibble of each of 16 bytes.
ALWAYS_INLINE Bytes paired_nibbles(const uint8_t* at) {
  const auto [low, high] = split_nibbles(at);
  return {
      __builtin_shufflevector(low, high, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23),
      __builtin_shufflevector(low, high, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15,
                              31)};
}

// The four two-bit fields of each of 8 bytes, lowest first.
ALWAYS_INLINE Bytes bit_pairs(const uint8_t* at) {
  const auto of_four = [](const uint8_t* four) {
    const Words wide = Words(signed_bytes(four)) & 0xFF, twice = wide | wide << 12;
    return Sixteen(twice | twice << 6) & 3;
  };
  return {of_four(at), of_four(at + 4)};
}

// Bytes 8 to 15 change places with bytes 16 to 23.
ALWAYS_INLINE Bytes swap_middle_octets(Bytes bytes) {
  const Octets low = Octets(bytes.low), high = Octets(bytes.high);
  return {Sixteen(Octets{low[0], high[0]}), Sixteen(Octets{low[1], high[1]})};
}

// Entries of a 16-entry table.
ALWAYS_INLINE Bytes look_up(const int8_t* table, Bytes indices) {
#ifdef HEADRACE_NEON
  const Sixteen entries = read<Sixteen>(table);
  return {vqtbl1q_u8(entries, indices.low), vqtbl1q_u8(entries, indices.high)};
#else
  uint8_t entries[sizeof(Bytes)];
  write(entries, indices);
  for (uint8_t& entry : entries) entry = table[entry];
  return read<Bytes>(entries);
#endif
}

// The same, of the table that four words `stride` bytes apart make.
ALWAYS_INLINE Bytes shuffle_words(const uint8_t* at, size_t stride, Bytes indices) {
  const auto word = [&](int i) { return read<uint32_t>(at + i * stride); };
  const Words words{word(0), word(1), word(2), word(3)};
  return look_up(reinterpret_cast<const int8_t*>(&words), indices);
}

ALWAYS_INLINE Bytes from_octets(uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
  return {Sixteen(Octets{a, b}), Sixteen(Octets{c, d})};
}

// Byte i is all ones where bit i is set.
ALWAYS_INLINE Bytes bit_mask(uint32_t bits) {
  const auto spread = [&](int i) { return (bits >> 8 * i & 0xFF) * uint64_t{0x0101010101010101}; };
  const Sixteen own_bit = Sixteen(Octets{} + 0x8040201008040201);
  const Bytes owners = from_octets(spread(0), spread(1), spread(2), spread(3));
  return {Sixteen((owners.low & own_bit) != 0), Sixteen((owners.high & own_bit) != 0)};
}

// 32 scaled floats, rounded to the nearest signed byte.
ALWAYS_INLINE Bytes round_to_bytes(const float* values, float scale) {
  uint8_t bytes[sizeof(Bytes)];
  // Adding 1.5 * 2^23 leaves the rounded integer at the bottom of the float.
  for (int i = 0; i < RUN_WEIGHTS; ++i) {
    const float shifted = values[i] * scale + 0x1.8p23f;
    bytes[i] = uint8_t(read<uint32_t>(&shifted));
  }
  return read<Bytes>(bytes);
}

// Integer dot products of weight codes and signed inputs, four to a lane.

// Tokens that share one pass over a panel of weights.
constexpr int TILE_TOKENS = 4;

// What must be added to codes in this range before a dot product.
constexpr int code_bias(int, int) { return 0; }

// Biased ranges of one class use the same instructions.
constexpr int code_class(int, int) { return 0; }

ALWAYS_INLINE Ints add_dots(Ints sums, Sixteen codes, Sixteen inputs) {
#ifdef HEADRACE_NEON
  return vdotq_s32(sums, int8x16_t(codes), int8x16_t(inputs));
#else
  const auto even = [](Sixteen bytes) { return Shorts(UnsignedShorts(bytes) << 8) >> 8; };
  const auto odd = [](Sixteen bytes) { return Shorts(bytes) >> 8; };
  const Ints pairs = Ints(even(codes) * even(inputs) + odd(codes) * odd(inputs));
  return sums + (Ints(Words(pairs) << 16) >> 16) + (pairs >> 16);
#endif
}

template <int>
ALWAYS_INLINE Eight dot_fours(Bytes codes, Bytes inputs) {
  return {__builtin_convertvector(add_dots(Ints{}, codes.low, inputs.low), Floats),
          __builtin_convertvector(add_dots(Ints{}, codes.high, inputs.high), Floats)};
}

// The sum of at most eight steps, counted from 0.
template <int>
struct DotSums {
  Ints sums{};

  ALWAYS_INLINE void add(int, Ints codes, Ints inputs) {
    sums = add_dots(sums, Sixteen(codes), Sixteen(inputs));
  }
  ALWAYS_INLINE Floats total(int) const { return __builtin_convertvector(sums, Floats); }
};

// Transposes SQUARE x SQUARE four-byte words. Strides are in bytes.
constexpr int SQUARE = 4;

ALWAYS_INLINE void transpose_square(const uint8_t* from, size_t from_stride, uint8_t* to,
                                    size_t to_stride) {
  Words rows[SQUARE];
  UNROLLED for (int i = 0; i < SQUARE; ++i) rows[i] = read<Words>(from + i * from_stride);
  const Words low01 = __builtin_shufflevector(rows[0], rows[1], 0, 4, 1, 5);
  const Words low23 = __builtin_shufflevector(rows[2], rows[3], 0, 4, 1, 5);
  const Words high01 = __builtin_shufflevector(rows[0], rows[1], 2, 6, 3, 7);
  const Words high23 = __builtin_shufflevector(rows[2], rows[3], 2, 6, 3, 7);
  write(to, __builtin_shufflevector(low01, low23, 0, 1, 4, 5));
  write(to + to_stride, __builtin_shufflevector(low01, low23, 2, 3, 6, 7));
  write(to + 2 * to_stride, __builtin_shufflevector(high01, high23, 0, 1, 4, 5));
  write(to + 3 * to_stride, __builtin_shufflevector(high01, high23, 2, 3, 6, 7));
}

}  // namespace
}  // namespace headrace
