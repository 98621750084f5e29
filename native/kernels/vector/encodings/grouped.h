// Integers whose float scales and packed zero points are stored apart, one for each group of a
// row's weights. checkpoint/quant_types.py describes the layouts.
#pragma once

#include "small_blocks.h"

namespace headrace {
namespace {

// A group is a whole row, or a power of two of its weights.
ALWAYS_INLINE int group_of(const Matrix& matrix, int column) {
  const int shift = 32 - __builtin_clz(matrix.tile_columns - 1);
  return lesser(column, matrix.columns - 1) >> shift;
}

// The matrix's scales at index_of(0) to index_of(7).
template <class IndexOf>
ALWAYS_INLINE Eight gather_scales(const Matrix& matrix, IndexOf index_of) {
  if (matrix.scale_type == QuantType::F32) {
    float floats[8];
    UNROLLED for (int i = 0; i < 8; ++i) floats[i] = read<float>(matrix.scales + 4 * index_of(i));
    return read<Eight>(floats);
  }
  const EightShorts halves = vector_of<EightShorts>(
      [&](int i) { return read<uint16_t>(matrix.scales + 2 * index_of(i)); });
  return matrix.scale_type == QuantType::F16 ? eight_halves(halves) : eight_brains(halves);
}

// Bytes are multiplied as signed ones, so their codes and zero points both lose 128.
template <int CODE_BITS>
struct Grouped
    : Codes<RUN_WEIGHTS * CODE_BITS, 32, CODE_BITS == 8 ? -128 : 0, CODE_BITS == 8 ? 127 : 15> {
  static constexpr int BITS = CODE_BITS;
  static constexpr int PER_WORD = 32 / BITS;
  static constexpr uint8_t SIGN = BITS == 8 ? 0x80 : 0;

  static ALWAYS_INLINE Eight offsets_of(uint64_t zeros, Eight scales) {
    return eight_bytes(zeros ^ each_byte(SIGN)) * scales * -1.f;
  }
};

template <int BITS>
struct GroupedRows : Grouped<BITS> {
  // Of the run's group, in a row-major grid.
  static ALWAYS_INLINE size_t index(Stored strip, int row, int run) {
    const Matrix& matrix = *strip.matrix;
    const size_t groups = group_of(matrix, matrix.columns) + 1;
    return row * groups + group_of(matrix, strip.column + run * RUN_WEIGHTS);
  }
  static ALWAYS_INLINE Eight scales(Stored strip) {
    return gather_scales(*strip.matrix, [&](int run) { return index(strip, strip.row, run); });
  }
};

template <int BITS>
struct PackedRows : GroupedRows<BITS> {
  using Base = GroupedRows<BITS>;

  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    if constexpr (BITS == 4) return paired_nibbles(strip.data, part);
    else return whole_bytes<32>(strip.data, part, Base::SIGN ^ Base::BIAS);
  }
  static ALWAYS_INLINE Eight offsets(Stored strip) {
    uint64_t zeros = each_byte(1 << (BITS - 1));
    if (const uint8_t* words = strip.matrix->zeros) {
      const int bit = strip.row % Base::PER_WORD * BITS;
      zeros = gather_bytes([&](int run) {
        return words[4 * Base::index(strip, strip.row / Base::PER_WORD, run) + bit / 8];
      });
      zeros = zeros >> bit % 8 & each_byte((1 << BITS) - 1);
    }
    return Base::offsets_of(zeros, Base::scales(strip));
  }
};

using INT4 = PackedRows<4>;
using UINT8 = PackedRows<8>;

struct INT8 : GroupedRows<8> {
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    return whole_bytes<32>(strip.data, part, BIAS);
  }
};

// A transposed encoding's codes are in lines, each with LINE_COLUMNS columns of every row. It has
//
//   static void steps(at, line_bytes, EightWords (&out)[2]);  eight columns of eight rows, from the
//                                                             first line's `at`; see PanelStrip
//   static uint64_t zeros(at, less_one);                      the zero points of eight rows

template <int BITS>
struct GPTQ : Grouped<BITS> {
  static constexpr int LINE_COLUMNS = 32 / BITS;

  static ALWAYS_INLINE void steps(const uint8_t* at, size_t line_bytes, EightWords (&out)[2]) {
    UNROLLED for (int i = 0; i < 2; ++i) {
      EightWords codes;
      std::memcpy(&codes, BITS == 8 ? at + i * line_bytes : at, sizeof codes);
      if constexpr (BITS == 8) {
        out[i] = codes ^ uint32_t(each_byte(GPTQ::SIGN ^ GPTQ::BIAS));
      } else {
        codes = codes >> 16 * i & 0xFFFF;
        codes = (codes | codes << 8) & 0x00FF00FF;
        out[i] = (codes | codes << 4) & 0x0F0F0F0F;
      }
    }
  }
  static ALWAYS_INLINE uint64_t zeros(const uint8_t* at, bool less_one) {
    const auto word = [&](int i) -> uint32_t {
      return read<uint32_t>(at + 4 * i) + (less_one ? 0xFFFFFFFF / ((1 << BITS) - 1) : 0);
    };
    if constexpr (BITS == 4) return spread<4>(word(0));
    else return word(0) | uint64_t{word(1)} << 32;
  }
};

struct AWQ4 : Grouped<4> {
  static constexpr int LINE_COLUMNS = 1;

  // Rows 0 to 7 are in bytes 0, 2, 0, 2, 1, 3, 1, 3 of a word: two in low nibbles, two in high.
  static ALWAYS_INLINE void steps(const uint8_t* at, size_t line_bytes, EightWords (&out)[2]) {
    constexpr uint64_t EARLY = 0x0E0A06020C080400, LATE = EARLY + each_byte(1);
    static constexpr uint64_t PLACES[] = {EARLY, EARLY, LATE, LATE};
    UNROLLED for (int i = 0; i < 2; ++i) {
      EightWords pairs;
      shuffle_words(at + 4 * i * line_bytes, line_bytes, reinterpret_cast<const uint8_t*>(PLACES),
                    pairs);
      out[i] = pairs >> EightWords{0, 0, 4, 4, 0, 0, 4, 4} & 0x0F0F0F0F;
    }
  }
  static ALWAYS_INLINE uint64_t zeros(const uint8_t* at, bool) {
    const uint32_t word = read<uint32_t>(at);
    return gather_bytes([&](int row) { return word >> 4 * (row / 2 + row % 2 * 4) & 15; });
  }
};

}  // namespace
}  // namespace headrace
