// AVX2, and AVX-512 with VNNI. narrow.h has the same interface, and describes it.
#pragma once

#include <immintrin.h>

#include <bit>

#include "common.h"

namespace headrace {
namespace {

// Floats

ALWAYS_INLINE __m128i quarters_to_halves(__m128i bytes) {
  return _mm_and_si128(_mm_slli_epi16(_mm_cvtepi8_epi16(bytes), 7), _mm_set1_epi16(~0x4000));
}

ALWAYS_INLINE __m128i load_eight_bytes(const void* at) {
  return _mm_cvtsi64_si128(read<int64_t>(at));
}

ALWAYS_INLINE float half_at(const void* at) { return _cvtsh_ss(read<uint16_t>(at)); }

#ifdef HEADRACE_AVX512
ALWAYS_INLINE Floats widen(Half, const void* at) { return _mm512_cvtph_ps(read<__m256i>(at)); }
ALWAYS_INLINE Floats widen(Brain, const void* at) {
  return Floats(_mm512_slli_epi32(_mm512_cvtepu16_epi32(read<__m256i>(at)), 16));
}
ALWAYS_INLINE Floats widen(Quarter, const void* at) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(read<__m128i>(at)), 7);
  return _mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(~0x4000)));
}
ALWAYS_INLINE Floats widen(int8_t, const void* at) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read<__m128i>(at)));
}
ALWAYS_INLINE void store_halves(void* at, Floats values) {
  write(at, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
#else
ALWAYS_INLINE Floats widen(Half, const void* at) { return _mm256_cvtph_ps(read<__m128i>(at)); }
ALWAYS_INLINE Floats widen(Brain, const void* at) {
  return Floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(read<__m128i>(at)), 16));
}
ALWAYS_INLINE Floats widen(Quarter, const void* at) {
  return _mm256_cvtph_ps(quarters_to_halves(load_eight_bytes(at)));
}
ALWAYS_INLINE Floats widen(int8_t, const void* at) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_eight_bytes(at)));
}
ALWAYS_INLINE void store_halves(void* at, Floats values) {
  write(at, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
#endif

// Eight

typedef float Eight __attribute__((vector_size(32)));

ALWAYS_INLINE Eight eight_bytes(uint64_t bytes) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_eight_bytes(&bytes)));
}

ALWAYS_INLINE Eight eight_halves(EightShorts halves) { return _mm256_cvtph_ps(__m128i(halves)); }

ALWAYS_INLINE Eight eight_brains(EightShorts brains) {
  return Eight(_mm256_slli_epi32(_mm256_cvtepu16_epi32(__m128i(brains)), 16));
}

template <int BYTES, class OffsetOf>
ALWAYS_INLINE EightShorts gather_shorts(const uint8_t* at, OffsetOf offset_of) {
#ifdef HEADRACE_AVX512
  if constexpr (BYTES >= 128) {
    const auto window = [&](int start) {
      const Shorts indices =
          vector_of<Shorts>([&](int i) { return (offset_of(i % 8) - start) / 2; });
      return _mm512_castsi512_si128(_mm512_permutex2var_epi16(
          read<__m512i>(at + start), __m512i(indices), read<__m512i>(at + start + 64)));
    };
    if (offset_of(7) < 128) return EightShorts(window(0));
    return EightShorts(_mm_blend_epi32(window(0), window(offset_of(7) - 126), 0xC));
  }
#else
  // At this stride, short i is at place i of piece i.
  if (offset_of(0) == 0 && offset_of(1) == 18 && offset_of(7) == 7 * 18) {
    const auto two = [&](int i) { return read<__m256i>(at + 32 * i); };
    const __m256i all = _mm256_blend_epi32(_mm256_blend_epi32(two(0), two(1), 0x22),
                                           _mm256_blend_epi32(two(2), two(3), 0x88), 0xCC);
    return EightShorts(
        _mm_blend_epi16(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1), 0xAA));
  }
#endif
  return vector_of<EightShorts>([&](int i) { return read<uint16_t>(at + offset_of(i)); });
}

ALWAYS_INLINE float sum_of(Eight values) {
  const __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

// Sixteen

#ifdef HEADRACE_AVX512
using Sixteen = Floats;

ALWAYS_INLINE Sixteen sixteen_bytes(Piece bytes) { return widen(int8_t{}, &bytes); }

ALWAYS_INLINE Sixteen sixteen_quarters(Piece bytes) { return widen(Quarter{}, &bytes); }

ALWAYS_INLINE Sixteen each_twice(Eight values) {
  const Ints indices = vector_of<Ints>([](int i) { return i / 2; });
  return _mm512_permutexvar_ps(__m512i(indices), _mm512_castps256_ps512(values));
}

ALWAYS_INLINE float sum_of(Sixteen values) {
  return sum_of(Eight(_mm512_castps512_ps256(values) + _mm512_extractf32x8_ps(values, 1)));
}
#else
using Sixteen = Pair<Eight>;

ALWAYS_INLINE Sixteen sixteen_bytes(Piece bytes) {
  const auto eight = [](__m128i low) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(low)); };
  return {eight(__m128i(bytes)), eight(_mm_srli_si128(__m128i(bytes), 8))};
}

ALWAYS_INLINE Sixteen sixteen_quarters(Piece bytes) {
  const auto eight = [](__m128i low) { return _mm256_cvtph_ps(quarters_to_halves(low)); };
  return {eight(__m128i(bytes)), eight(_mm_srli_si128(__m128i(bytes), 8))};
}

ALWAYS_INLINE Sixteen each_twice(Eight values) {
  return {__builtin_shufflevector(values, values, 0, 0, 1, 1, 2, 2, 3, 3),
          __builtin_shufflevector(values, values, 4, 4, 5, 5, 6, 6, 7, 7)};
}

ALWAYS_INLINE float sum_of(Sixteen values) { return sum_of(values.low + values.high); }
#endif

// Bytes

#ifdef HEADRACE_AVX512
ALWAYS_INLINE Bytes in_each_piece(Piece piece) {
  return Bytes(_mm512_broadcast_i32x4(__m128i(piece)));
}

ALWAYS_INLINE Bytes shuffle(Bytes table, Bytes indices) {
  return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

template <class OffsetOf>
ALWAYS_INLINE Bytes pieces(const uint8_t* at, int, OffsetOf offset_of) {
  const auto piece = [&](int band) { return read<__m128i>(at + offset_of(band)); };
  const int step = offset_of(1) - offset_of(0);
  if (step == 16) return read<Bytes>(at + offset_of(0));
  __m512i all = _mm512_broadcast_i32x4(piece(0));
  if (step) all = _mm512_mask_broadcast_i32x4(all, 0x00F0, piece(1));
  if (offset_of(2) != offset_of(0)) all = _mm512_mask_broadcast_i32x4(all, 0xFF00, piece(2));
  if (step) all = _mm512_mask_broadcast_i32x4(all, 0xF000, piece(3));
  return Bytes(all);
}

ALWAYS_INLINE Pair<Bytes> piece_pairs(const uint8_t* at, int) {
  const __m512i early = read<__m512i>(at), late = read<__m512i>(at + 64);
  return {Bytes(_mm512_shuffle_i32x4(early, late, 0x88)),
          Bytes(_mm512_shuffle_i32x4(early, late, 0xDD))};
}

ALWAYS_INLINE Shorts widen_bytes(const uint8_t* at) {
  return Shorts(_mm512_cvtepu8_epi16(read<__m256i>(at)));
}

ALWAYS_INLINE Words each_word_twice(const uint8_t* at) {
  const Ints indices = vector_of<Ints>([](int i) { return i / 2; });
  return Words(
      _mm512_permutexvar_epi32(__m512i(indices), _mm512_castsi256_si512(read<__m256i>(at))));
}

template <class OctetOf>
ALWAYS_INLINE Bytes gather_octets(OctetOf octet_of) {
  const auto four = [&](int first) {
    __m512i octets = _mm512_set1_epi64(octet_of(first));
    UNROLLED for (int i = 1; i < 4; ++i) {
      octets = _mm512_mask_set1_epi64(octets, 0x11 << i, octet_of(first + i));
    }
    return octets;
  };
  return Bytes(_mm512_mask_blend_epi64(0xF0, four(0), four(4)));
}

ALWAYS_INLINE __mmask64 own_bits(Bytes octets) {
  return _mm512_test_epi8_mask(__m512i(octets), _mm512_set1_epi64(OWN_BITS));
}

ALWAYS_INLINE Bytes where_bits(Bytes octets, uint8_t value) {
  return Bytes(_mm512_maskz_mov_epi8(own_bits(octets), _mm512_set1_epi8(value)));
}

ALWAYS_INLINE Bytes add_with_signs(uint8_t base, Bytes values, Bytes signs) {
  return Bytes(_mm512_mask_sub_epi8(__m512i(base + values), own_bits(signs), _mm512_set1_epi8(base),
                                    __m512i(values)));
}

// Entries of a table of COUNT shorts, a power of two from 64 on. Indices' higher bits are ignored.
template <int COUNT>
ALWAYS_INLINE Shorts look_up_shorts(const uint16_t* table, Shorts indices) {
  if constexpr (COUNT == 64) {
    return Shorts(_mm512_permutex2var_epi16(read<__m512i>(table), __m512i(indices),
                                            read<__m512i>(table + 32)));
  } else {
    const __mmask32 late = _mm512_test_epi16_mask(__m512i(indices), _mm512_set1_epi16(COUNT / 2));
    const auto from = [&](int i) { return __m512i(look_up_shorts<COUNT / 2>(table + i, indices)); };
    return Shorts(_mm512_mask_blend_epi16(late, from(0), from(COUNT / 2)));
  }
}
#else
ALWAYS_INLINE Bytes in_each_piece(Piece piece) {
  return Bytes(_mm256_broadcastsi128_si256(__m128i(piece)));
}

ALWAYS_INLINE Bytes shuffle(Bytes table, Bytes indices) {
  return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

template <class OffsetOf>
ALWAYS_INLINE Bytes pieces(const uint8_t* at, int part, OffsetOf offset_of) {
  const int first = offset_of(2 * part), second = offset_of(2 * part + 1);
  if (second == first) return in_each_piece(read<Piece>(at + first));
  if (second == first + 16) return read<Bytes>(at + first);
  return Bytes(_mm256_set_m128i(read<__m128i>(at + second), read<__m128i>(at + first)));
}

ALWAYS_INLINE Pair<Bytes> piece_pairs(const uint8_t* at, int part) {
  const auto offset_of = [](int band) { return 32 * band; };
  return {pieces(at, part, offset_of), pieces(at + 16, part, offset_of)};
}

ALWAYS_INLINE Shorts widen_bytes(const uint8_t* at) {
  return Shorts(_mm256_cvtepu8_epi16(read<__m128i>(at)));
}

ALWAYS_INLINE Words each_word_twice(const uint8_t* at) {
  return Words(shuffle(in_each_piece(read<Piece>(at)),
                       vector_of<Bytes>([](int i) { return i / 8 * 4 + i % 4; })));
}

template <class OctetOf>
ALWAYS_INLINE Bytes gather_octets(OctetOf octet_of) {
  const auto octet = [&](int i) { return _mm256_set1_epi64x(octet_of(i)); };
  return Bytes(_mm256_blend_epi32(_mm256_blend_epi32(octet(0), octet(1), 0x0C),
                                  _mm256_blend_epi32(octet(2), octet(3), 0xC0), 0xF0));
}

template <class WordOf>
ALWAYS_INLINE Bytes gather_words(WordOf word_of) {
  const auto word = [&](int i) { return _mm256_set1_epi32(word_of(i)); };
  const auto two = [&](int i) { return _mm256_blend_epi32(word(i), word(i + 1), 0xAA); };
  const auto four = [&](int i) { return _mm256_blend_epi32(two(i), two(i + 2), 0xCC); };
  return Bytes(_mm256_blend_epi32(four(0), four(4), 0xF0));
}

ALWAYS_INLINE Bytes where_bits(Bytes octets, uint8_t value) {
  const Bytes own = Bytes(_mm256_set1_epi64x(OWN_BITS));
  return Bytes((octets & own) == own) & value;
}

ALWAYS_INLINE Bytes add_with_signs(uint8_t base, Bytes values, Bytes signs) {
  // A set bit carries up into the byte's sign, and no byte is left at 0.
  const Bytes carries = vector_of<Bytes>([](int i) { return i % 8 == 7 ? 1 : 128 - (1 << i % 8); });
  const Bytes negative = (signs & Bytes(_mm256_set1_epi64x(OWN_BITS))) + carries;
  return Bytes(_mm256_sign_epi8(__m256i(values), __m256i(negative))) + base;
}
#endif

template <int COPIES>
ALWAYS_INLINE Shorts repeat_shorts(const uint8_t* at) {
  Piece source{};
  if constexpr (sizeof(Shorts) / COPIES == 16) source = read<Piece>(at);
  else if constexpr (sizeof(Shorts) / COPIES == 8) source = Piece(load_eight_bytes(at));
  else source = Piece(_mm_cvtsi32_si128(read<int32_t>(at)));
  return Shorts(shuffle(in_each_piece(source),
                        vector_of<Bytes>([](int i) { return i / 2 / COPIES * 2 + i % 2; })));
}

ALWAYS_INLINE Bytes fill_octets(Bytes bytes, int first, int second) {
  return shuffle(bytes, vector_of<Bytes>([&](int i) { return i & 8 ? second : first; }));
}

ALWAYS_INLINE Bytes over_octets(Shorts shorts, int group) {
  return fill_octets(Bytes(shorts), 4 * group, 4 * group + 2);
}

ALWAYS_INLINE void shuffle_words(const uint8_t* at, size_t stride, const uint8_t* indices,
                                 EightWords& out) {
  const auto word = [&](int i) { return _mm256_set1_epi32(read<int32_t>(at + i * stride)); };
  const __m256i words = _mm256_blend_epi32(_mm256_blend_epi32(word(0), word(1), 0x22),
                                           _mm256_blend_epi32(word(2), word(3), 0x88), 0xCC);
  out = EightWords(_mm256_shuffle_epi8(words, read<__m256i>(indices)));
}

ALWAYS_INLINE Pair<Piece> round_to_bytes(const float* values, float scale) {
  const auto rounded = [&](int i) {
    return _mm256_cvtps_epi32(read<Eight>(values + 8 * i) * scale);
  };
  const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(rounded(0), rounded(1)),
                                            _mm256_packs_epi32(rounded(2), rounded(3)));
  const __m256i all =
      _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  return {Piece(_mm256_castsi256_si128(all)), Piece(_mm256_extracti128_si256(all, 1))};
}

// Integer dot products. The instructions take unsigned weights, so signed codes get a bias, except
// on AVX2 where that could saturate: there the signs move to the inputs.

#ifdef HEADRACE_AVX512
constexpr int TILE_TOKENS = 6;

constexpr int code_bias(int lowest, int) { return lowest < 0 ? std::bit_ceil(0u - lowest) : 0; }

constexpr int code_class(int, int) { return 0; }

ALWAYS_INLINE Ints add_dots(Ints sums, Bytes codes, Bytes inputs) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(inputs)));
}

template <int>
ALWAYS_INLINE Eight run_dots(const Part (&codes)[PARTS], const int8_t* inputs) {
  const auto add = [&](Ints sums, int group) {
    return add_dots(sums, codes[0].groups[group], read<Bytes>(inputs + 64 * group));
  };
  const Ints early = add(add(Ints{}, 0), 1), late = add(add(Ints{}, 2), 3);
  constexpr auto even = [](int i) { return i % 2 * 16 + i % 8 / 2 * 4 + i / 8 * 2; };
  constexpr auto odd = [](int i) { return i % 2 * 16 + i % 8 / 2 * 4 + i / 8 * 2 + 1; };
  const __m512i halves = __m512i(permute<even>(early, late) + permute<odd>(early, late));
  return _mm256_cvtepi32_ps(
      _mm256_add_epi32(_mm512_castsi512_si256(halves), _mm512_extracti32x8_epi32(halves, 1)));
}

template <int>
ALWAYS_INLINE Sixteen group_dots(const Part (&codes)[PARTS], const int8_t* inputs) {
  const auto dots = [&](int group) {
    return add_dots(Ints{}, codes[0].groups[group], read<Bytes>(inputs + 64 * group));
  };
  const auto add_neighbours = [](Ints a, Ints b) {
    const auto [even, odd] = deinterleave(a, b);
    return even + odd;
  };
  const Ints sums =
      add_neighbours(add_neighbours(dots(0), dots(1)), add_neighbours(dots(2), dots(3)));
  return _mm512_cvtepi32_ps(__m512i(sums));
}

template <int>
struct DotSums {
  __m512i sums{};

  ALWAYS_INLINE void add(int, Ints codes, Ints inputs) {
    sums = _mm512_dpbusd_epi32(sums, __m512i(codes), __m512i(inputs));
  }
  ALWAYS_INLINE Floats total(int) const { return _mm512_cvtepi32_ps(sums); }
};
#else
constexpr int TILE_TOKENS = 4;
constexpr int SIGNED_CODES = 0, NEGATABLE_CODES = -1;  // the latter are never -128

constexpr int code_bias(int lowest, int highest) {
  const int bias = lowest < 0 ? std::bit_ceil(0u - lowest) : 0;
  return bias + highest < 128 ? bias : 0;
}

// How many pairs of products fit in 16 bits.
constexpr int code_class(int lowest, int highest) {
  if (lowest < 0) return lowest > -128 ? NEGATABLE_CODES : SIGNED_CODES;
  return highest <= 16 ? 8 : highest <= 32 ? 4 : highest <= 64 ? 2 : 1;
}

template <int CLASS>
ALWAYS_INLINE __m256i dot_pairs(__m256i codes, __m256i inputs) {
  if constexpr (CLASS > 0) return _mm256_maddubs_epi16(codes, inputs);
  return _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(inputs, codes));
}

ALWAYS_INLINE __m256i add_pairs(__m256i pairs) {
  return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

// Sums of TERMS pairs of products, in 16 bits for as long as they fit.
template <int CLASS, int TERMS>
struct Dots {
  static constexpr int MOST_SHORT = CLASS > 0 ? CLASS : 1;
  __m256i sums;

  ALWAYS_INLINE __m256i wide() const { return TERMS <= MOST_SHORT ? add_pairs(sums) : sums; }

  // `arrange` may move the words of the two terms.
  template <class Arrange>
  ALWAYS_INLINE Dots<CLASS, 2 * TERMS> add(Dots other, Arrange arrange) const {
    constexpr bool FITS = 2 * TERMS <= MOST_SHORT;
    const auto [a, b] = arrange(Ints(FITS ? sums : wide()), Ints(FITS ? other.sums : other.wide()));
    return {FITS ? __m256i(Shorts(a) + Shorts(b)) : __m256i(a + b)};
  }
  ALWAYS_INLINE auto operator+(Dots other) const {
    return add(other, [](Ints a, Ints b) { return Pair<Ints>{a, b}; });
  }
  ALWAYS_INLINE auto add_neighbours(Dots other) const {
    return add(other, [](Ints a, Ints b) { return deinterleave(a, b); });
  }
};

template <int CLASS>
ALWAYS_INLINE Dots<CLASS, 1> dots_of(const Part (&codes)[PARTS], const int8_t* inputs, int i) {
  const __m256i own = __m256i(codes[i / 4].groups[i % 4]), given = read<__m256i>(inputs + 32 * i);
  // If the signs can move to the codes instead, several rows share the inputs' magnitudes.
  return {CLASS == NEGATABLE_CODES ? dot_pairs<CLASS>(given, own) : dot_pairs<CLASS>(own, given)};
}

template <int CLASS>
ALWAYS_INLINE Eight run_dots(const Part (&codes)[PARTS], const int8_t* inputs) {
  const auto run = [&](int i) {
    return dots_of<CLASS>(codes, inputs, i) + dots_of<CLASS>(codes, inputs, i + 1);
  };
  const auto part = [&](int i) { return run(i).add_neighbours(run(i + 2)); };
  const auto early = part(0), late = part(4);
  return _mm256_cvtepi32_ps(_mm256_permute4x64_epi64(early.add_neighbours(late).wide(), 0xD8));
}

template <int CLASS>
ALWAYS_INLINE Dots<CLASS, 4> part_dots(const Part (&codes)[PARTS], const int8_t* inputs, int part) {
  const auto two = [&](int i) {
    return dots_of<CLASS>(codes, inputs, i).add_neighbours(dots_of<CLASS>(codes, inputs, i + 1));
  };
  return two(4 * part).add_neighbours(two(4 * part + 2));
}

template <int CLASS>
ALWAYS_INLINE Sixteen group_dots(const Part (&codes)[PARTS], const int8_t* inputs) {
  const auto part = [&](int i) {
    return _mm256_cvtepi32_ps(part_dots<CLASS>(codes, inputs, i).wide());
  };
  return {part(0), part(1)};
}

// The same, times an integer for each group, which `factors` has twice in a row. That is free.
template <int CLASS>
ALWAYS_INLINE Sixteen group_dots(const Part (&codes)[PARTS], const int8_t* inputs,
                                 const Shorts (&factors)[PARTS]) {
  static_assert(CLASS >= 4);
  const auto part = [&](int i) {
    const __m256i shorts = part_dots<CLASS>(codes, inputs, i).sums;
    return _mm256_cvtepi32_ps(_mm256_madd_epi16(shorts, __m256i(factors[i])));
  };
  return {part(0), part(1)};
}

template <int CLASS>
struct DotSums {
  static constexpr int SHORT_STEPS = CLASS > 0 ? CLASS : 1;
  __m256i shorts{};
  __m256i sums{};

  // The empty asm statements stop the compiler from doing all the products first and spilling them.
  ALWAYS_INLINE void add(int step, Ints codes, Ints inputs) {
    const __m256i pairs = dot_pairs<CLASS>(__m256i(codes), __m256i(inputs));
    shorts = step % SHORT_STEPS ? _mm256_add_epi16(shorts, pairs) : pairs;
    if ((step + 1) % SHORT_STEPS) {
      asm volatile("" : "+x"(shorts));
    } else {
      sums = _mm256_add_epi32(sums, add_pairs(shorts));
      asm volatile("" : "+x"(sums));
    }
  }
  ALWAYS_INLINE Floats total(int steps) const {
    return _mm256_cvtepi32_ps(steps < SHORT_STEPS ? add_pairs(shorts) : sums);
  }
};
#endif

ALWAYS_INLINE void transpose_square(const uint8_t* from, size_t from_stride, uint8_t* to,
                                    size_t to_stride) {
#ifdef HEADRACE_AVX512
  UNROLLED for (int half = 0; half < 2; ++half) {
    Bytes early[4], late[4];
    UNROLLED for (int i = 0; i < 4; ++i) {
      const auto two_rows = [&](int row) {
        const uint8_t* at = from + (row + i) * from_stride + 32 * half;
        return _mm512_inserti32x8(_mm512_castsi256_si512(read<__m256i>(at)),
                                  read<__m256i>(at + 4 * from_stride), 1);
      };
      early[i] = Bytes(_mm512_shuffle_i32x4(two_rows(0), two_rows(8), 0x88));
      late[i] = Bytes(_mm512_shuffle_i32x4(two_rows(0), two_rows(8), 0xDD));
    }
    transpose_pieces(early, to + 8 * half * to_stride, to_stride);
    transpose_pieces(late, to + (8 * half + 4) * to_stride, to_stride);
  }
#else
  UNROLLED for (int half = 0; half < 2; ++half) {
    Bytes rows[4];
    UNROLLED for (int i = 0; i < 4; ++i) {
      const uint8_t* at = from + i * from_stride + 16 * half;
      rows[i] = Bytes(_mm256_set_m128i(read<__m128i>(at + 4 * from_stride), read<__m128i>(at)));
    }
    transpose_pieces(rows, to + 4 * half * to_stride, to_stride);
  }
#endif
}

}  // namespace
}  // namespace headrace
