// AVX2, and AVX-512 with VNNI. narrow.h has the same interface, and describes it.
#pragma once

#include <immintrin.h>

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

ALWAYS_INLINE Eight eight_halves(const uint8_t* at, int stride) {
  const auto half = [&](int i) { return read<int16_t>(at + i * stride); };
  return _mm256_cvtph_ps(
      _mm_setr_epi16(half(0), half(1), half(2), half(3), half(4), half(5), half(6), half(7)));
}

ALWAYS_INLINE Eight eight_brains(const uint8_t* at) {
  const auto half = [&](int i) { return read<int16_t>(at + 2 * i); };
  const __m128i halves =
      _mm_setr_epi16(half(0), half(1), half(2), half(3), half(4), half(5), half(6), half(7));
  return Eight(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

ALWAYS_INLINE Eight eight_quarters(const uint8_t* at) {
  return _mm256_cvtph_ps(quarters_to_halves(load_eight_bytes(at)));
}

ALWAYS_INLINE Eight four_of_each(const float* pair) {
  return _mm256_blend_ps(_mm256_broadcast_ss(pair), _mm256_broadcast_ss(pair + 1), 0xF0);
}

ALWAYS_INLINE float sum_of_eight(Eight values) {
  const __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

// Bytes

typedef uint8_t Bytes __attribute__((vector_size(32)));

ALWAYS_INLINE Bytes field(Bytes bytes, int from, int bits, int to = 0) {
  const __m256i moved = from >= to ? _mm256_srli_epi16(__m256i(bytes), from - to)
                                   : _mm256_slli_epi16(__m256i(bytes), to - from);
  const uint8_t mask = uint8_t(((1 << bits) - 1) << to);
  return Bytes(moved) & mask;
}

ALWAYS_INLINE Bytes split_nibbles(const uint8_t* at) {
  const __m128i packed = read<__m128i>(at);
  return Bytes(_mm256_set_m128i(_mm_srli_epi16(packed, 4), packed)) & uint8_t{15};
}

ALWAYS_INLINE Bytes paired_nibbles(const uint8_t* at) {
  const __m256i wide = _mm256_cvtepu8_epi16(read<__m128i>(at));
  return Bytes(wide | _mm256_slli_epi16(wide, 4)) & uint8_t{15};
}

ALWAYS_INLINE Bytes bit_pairs(const uint8_t* at) {
  const __m256i wide = _mm256_cvtepu8_epi32(load_eight_bytes(at));
  const __m256i twice = wide | _mm256_slli_epi32(wide, 12);
  return Bytes(twice | _mm256_slli_epi32(twice, 6)) & uint8_t{3};
}

ALWAYS_INLINE Bytes swap_middle_octets(Bytes bytes) {
  return Bytes(_mm256_permute4x64_epi64(__m256i(bytes), 0xD8));
}

ALWAYS_INLINE Bytes shuffle_words(const uint8_t* at, size_t stride, Bytes indices) {
  const auto word = [&](int i) { return _mm256_set1_epi32(read<int32_t>(at + i * stride)); };
  const __m256i words = _mm256_blend_epi32(_mm256_blend_epi32(word(0), word(1), 0x22),
                                           _mm256_blend_epi32(word(2), word(3), 0x88), 0xCC);
  return Bytes(_mm256_shuffle_epi8(words, __m256i(indices)));
}

ALWAYS_INLINE Bytes look_up(const int8_t* table, Bytes indices) {
  const __m256i both = _mm256_broadcastsi128_si256(read<__m128i>(table));
  return Bytes(_mm256_shuffle_epi8(both, __m256i(indices)));
}

ALWAYS_INLINE Bytes from_octets(uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
  return Bytes(_mm256_setr_epi64x(a, b, c, d));
}

ALWAYS_INLINE Bytes bit_mask(uint32_t bits) {
#ifdef HEADRACE_AVX512
  return Bytes(_mm256_movm_epi8(bits));
#else
  constexpr uint64_t ONES = 0x0101010101010101;
  const __m256i owners = __m256i(from_octets(0, ONES, 2 * ONES, 3 * ONES));
  const __m256i own_bit = _mm256_set1_epi64x(0x8040201008040201);
  const __m256i spread = _mm256_shuffle_epi8(_mm256_set1_epi32(bits), owners);
  return Bytes(_mm256_cmpeq_epi8(spread & own_bit, own_bit));
#endif
}

ALWAYS_INLINE Bytes round_to_bytes(const float* values, float scale) {
  const auto rounded = [&](int i) {
    return _mm256_cvtps_epi32(read<Eight>(values + 8 * i) * scale);
  };
  const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(rounded(0), rounded(1)),
                                            _mm256_packs_epi32(rounded(2), rounded(3)));
  return Bytes(_mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

// Integer dot products. The instructions take unsigned weights, so signed codes get a bias, except
// on AVX2 where that could saturate: there the signs move to the inputs.

#ifdef HEADRACE_AVX512
constexpr int TILE_TOKENS = 6;

constexpr int code_bias(int lowest, int) { return -lowest; }

constexpr int code_class(int, int) { return 0; }

template <int>
ALWAYS_INLINE Eight dot_fours(Bytes codes, Bytes inputs) {
  return _mm256_cvtepi32_ps(_mm256_dpbusd_epi32(__m256i{}, __m256i(codes), __m256i(inputs)));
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
constexpr int SIGNED_CODES = 0;

constexpr int code_bias(int lowest, int highest) { return highest - lowest < 128 ? -lowest : 0; }

// How many pairs of products fit in 16 bits.
constexpr int code_class(int lowest, int highest) {
  if (lowest < 0) return SIGNED_CODES;
  return highest <= 16 ? 8 : highest <= 32 ? 4 : highest <= 64 ? 2 : 1;
}

template <int CLASS>
ALWAYS_INLINE __m256i dot_pairs(__m256i codes, __m256i inputs) {
  if constexpr (CLASS != SIGNED_CODES) return _mm256_maddubs_epi16(codes, inputs);
  return _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(inputs, codes));
}

ALWAYS_INLINE __m256i add_pairs(__m256i pairs) {
  return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

template <int CLASS>
ALWAYS_INLINE Eight dot_fours(Bytes codes, Bytes inputs) {
  return _mm256_cvtepi32_ps(add_pairs(dot_pairs<CLASS>(__m256i(codes), __m256i(inputs))));
}

template <int CLASS>
struct DotSums {
  static constexpr int SHORT_STEPS = CLASS == SIGNED_CODES ? 1 : CLASS;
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

constexpr int SQUARE = 8;

ALWAYS_INLINE void transpose_square(const uint8_t* from, size_t from_stride, uint8_t* to,
                                    size_t to_stride) {
  UNROLLED for (int half = 0; half < 2; ++half) {
    __m256 rows[4];
    UNROLLED for (int i = 0; i < 4; ++i) {
      const uint8_t* at = from + i * from_stride + 16 * half;
      rows[i] = _mm256_set_m128(read<__m128>(at + 4 * from_stride), read<__m128>(at));
    }
    const __m256 low01 = _mm256_unpacklo_ps(rows[0], rows[1]);
    const __m256 low23 = _mm256_unpacklo_ps(rows[2], rows[3]);
    const __m256 high01 = _mm256_unpackhi_ps(rows[0], rows[1]);
    const __m256 high23 = _mm256_unpackhi_ps(rows[2], rows[3]);
    uint8_t* at = to + 4 * half * to_stride;
    write(at, _mm256_shuffle_ps(low01, low23, 0x44));
    write(at + to_stride, _mm256_shuffle_ps(low01, low23, 0xEE));
    write(at + 2 * to_stride, _mm256_shuffle_ps(high01, high23, 0x44));
    write(at + 3 * to_stride, _mm256_shuffle_ps(high01, high23, 0xEE));
  }
}

}  // namespace
}  // namespace headrace
