// Blocks of 256 weights that index a grid: rows of four or eight values (checkpoint/codebooks.py).
//
// A piece of `Shorts` has one for each of its band's eight octets of weights.
#pragma once

#include "strip.h"

namespace headrace {
namespace {

// AVX-512 searches a small grid in registers, 32 rows at once. Otherwise each row is loaded.
template <int BYTES, int GROUP, int LOWEST, int HIGHEST, int ZERO, int ROWS>
struct RowsOfEight : OneBlock<BYTES, GROUP, LOWEST, HIGHEST, ZERO> {
  static constexpr int INDICES = 32;

  static ALWAYS_INLINE Part rows(Stored strip, int part) {
    const Codebook& book = *strip.codebook;
    const uint16_t* indices = strip.indices + 8 * PIECES * part;
#ifdef HEADRACE_AVX512
    if constexpr (ROWS <= 256) {
      const Bytes packed = Bytes(look_up_shorts<ROWS>(book.packed, read<Shorts>(indices)));
      return look_up(book.levels, 0, bit_pairs_by<uint16_t, uint32_t>(packed));
    }
#endif
    return part_of([&](int group) {
      return gather_octets([&](int i) {
        return read<uint64_t>(book.rows + 8 * size_t{indices[i / 2 * 8 + 2 * group + i % 2]});
      });
    });
  }
};

// After the scale come the indices' low bytes. A part has a vector of indices for its bands' first
// runs, and one for their second.
template <int BYTES, int HIGHEST, int ROWS>
struct RowsOfFour : OneBlock<BYTES, 32, -HIGHEST, HIGHEST> {
  static constexpr int INDICES = 64;

  static ALWAYS_INLINE Shorts indices(Stored strip, int vector) {
    const Bytes both = read<Bytes>(strip.data + 2 + vector / 2 * sizeof(Bytes));
    const auto [early, late] = interleave<uint8_t>(both, Bytes{});
    return Shorts(vector % 2 ? late : early);
  }
  static ALWAYS_INLINE Part rows(Stored strip, int part) {
    const Codebook& book = *strip.codebook;
    const auto of_run = [&](int run) { return strip.indices + 8 * PIECES * (2 * part + run); };
#ifdef HEADRACE_AVX512
    const auto levels = [&](int run) {
      const Shorts packed = look_up_shorts<ROWS>(book.packed, read<Shorts>(of_run(run)));
      return nibbles_by<uint16_t>(Bytes(packed));
    };
    return look_up(book.levels, 0, part_of(levels(0), levels(1)));
#else
    return part_of([&](int group) {
      return gather_words([&](int i) {
        // Loads are what this waits for, so one brings two indices.
        const uint16_t* two = of_run(group / 2) + i / 4 * 8 + group % 2 * 4 + (i & 2);
        const size_t index = uint16_t(read<uint32_t>(two) >> i % 2 * 16);
        return read<uint32_t>(book.rows + 4 * index);
      });
    });
#endif
  }
};

// A byte for each octet.
ALWAYS_INLINE Shorts octet_bytes(const uint8_t* at, int part) {
  return widen_bytes(at + 8 * PIECES * part);
}

// Two bytes for each octet.
ALWAYS_INLINE Bytes octet_pairs(const uint8_t* at, int part) {
  return read<Bytes>(at + 16 * PIECES * part);
}

// Fields of BITS bits that start at bit first_of(octet), moved to bit 8.
template <int BITS, class FirstOf>
ALWAYS_INLINE Shorts index_tops(Shorts fields, FirstOf first_of) {
  const Shorts raise = vector_of<Shorts>([&](int i) { return 1 << (16 - BITS - first_of(i % 8)); });
  return (fields * raise) >> (8 - BITS) & uint16_t{((1 << BITS) - 1) << 8};
}

ALWAYS_INLINE Part with_signs(uint8_t bias, Part values, Shorts signs) {
  return part_of([&](int group) {
    return add_with_signs(bias, values.groups[group], over_octets(signs, group));
  });
}

// For each seven signs, a byte of ones for each that is set. The eighth makes their number even.
struct EvenSigns {
  uint64_t masks[128] = {};

  constexpr EvenSigns() {
    for (int seven = 0; seven < 128; ++seven) {
      const int eight = seven | __builtin_parity(seven) << 7;
      for (int i = 0; i < 8; ++i) masks[seven] |= uint64_t{eight >> i & 1 ? 0xFFu : 0} << 8 * i;
    }
  }
};
constexpr EvenSigns EVEN_SIGNS;

// Wide vectors work the eighth signs out from `sevens`. Narrow ones look up seven_of(octet).
template <class SevenOf>
ALWAYS_INLINE Part with_even_signs(uint8_t bias, Part values, Shorts sevens, SevenOf seven_of) {
  if constexpr (PIECES > 1) {
    const Bytes eighths = vector_of<Bytes>([](int i) { return __builtin_parity(i % 16) << 7; });
    return with_signs(bias, values, sevens | Shorts(shuffle(eighths, Bytes(sevens ^ sevens >> 4))));
  }
  return part_of([&](int group) {
    const Bytes masks =
        gather_octets([&](int i) { return EVEN_SIGNS.masks[seven_of(2 * group + i)]; });
    return (values.groups[group] ^ masks) - masks + bias;
  });
}

// Each run has a word with seven signs for each of its octets. They are STRIDE bytes apart from
// `at` on, and they are also the odd words of `runs`.
template <int STRIDE>
ALWAYS_INLINE Part with_signs_of_runs(uint8_t bias, Part values, Bytes runs, const uint8_t* at) {
  // Each octet takes the two bytes that its signs lie in.
  const auto source = [](int i) { return i % 16 / 8 * 8 + 4 + i % 8 / 2 * 7 / 8 + i % 2; };
  const Shorts raise = vector_of<Shorts>([](int i) { return 1 << (9 - i % 4 * 7 % 8); });
  const Shorts sevens = Shorts(shuffle(runs, vector_of<Bytes>(source))) * raise >> 9;
  return with_even_signs(bias, values, sevens, [&](int octet) {
    return read<uint32_t>(at + octet / 4 * STRIDE) >> octet % 4 * 7 & 127;
  });
}

ALWAYS_INLINE Eight odd_multiples(uint64_t steps, float unit) {
  return eight_bytes(2 * steps + each_byte(1)) * unit;
}

ALWAYS_INLINE Sixteen odd_multiples(Piece steps, float unit) {
  return sixteen_bytes(steps + steps + 1) * unit;
}

// The same, of the top nibbles of eight words.
ALWAYS_INLINE Eight odd_multiples(const EightWords& words, float unit) {
  typedef int32_t EightInts __attribute__((vector_size(32)));
  typedef float EightFloats __attribute__((vector_size(32)));
  const EightFloats odd = __builtin_convertvector(EightInts(words >> 27 | 1), EightFloats);
  return read<Eight>(&odd) * unit;
}

ALWAYS_INLINE uint64_t nibbles_at(const uint8_t* at) { return spread<4>(read<uint32_t>(at)); }

// The scale, then per run four indices and a word of signs and scale.
struct IQ2_XXS : RowsOfEight<66, 32, -43, 43, 0, 256> {
  static ALWAYS_INLINE Shorts indices(Stored strip, int part) {
    const Bytes runs = octet_pairs(strip.data + 2, part);
    return Shorts(interleave<uint8_t>(deinterleave(runs, runs).low, Bytes{}).low);
  }
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    return with_signs_of_runs<8>(BIAS, rows(strip, part), octet_pairs(strip.data + 2, part),
                                 strip.data + 6 + 16 * PIECES * part);
  }
  static ALWAYS_INLINE Eight scales(Stored strip) {
    EightWords halves[2];
    UNROLLED for (int i = 0; i < 2; ++i) std::memcpy(&halves[i], strip.data + 2 + 32 * i, 32);
    const EightWords words =
        __builtin_shufflevector(halves[0], halves[1], 1, 3, 5, 7, 9, 11, 13, 15);
    return odd_multiples(words, half_at(strip.data) / 8);
  }
};

// The scale, 32 shorts of a nine-bit index and seven signs, 16 scale nibbles.
struct IQ2_XS : RowsOfEight<74, 16, -43, 43, 0, 512> {
  static ALWAYS_INLINE Shorts indices(Stored strip, int part) {
    return Shorts(octet_pairs(strip.data + 2, part)) & 511;
  }
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    const uint8_t* at = strip.data + 2 + 16 * PIECES * part;
    return with_even_signs(BIAS, rows(strip, part), read<Shorts>(at) >> 9,
                           [&](int octet) { return at[2 * octet + 1] >> 1; });
  }
  static ALWAYS_INLINE Sixteen scales(Stored strip) {
    return odd_multiples(sixteen_nibbles(strip.data + 66), half_at(strip.data) / 8);
  }
};

// The scale, 32 indices, 32 bytes of signs, 8 of the indices' top bits, 16 scale nibbles.
struct IQ2_S : RowsOfEight<82, 16, -43, 43, 0, 1024> {
  static ALWAYS_INLINE Shorts indices(Stored strip, int part) {
    const Shorts tops = repeat_shorts<8>(strip.data + 66 + 2 * PIECES * part);
    return octet_bytes(strip.data + 2, part) |
           index_tops<2>(tops, [](int octet) { return 2 * octet; });
  }
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    return with_signs(BIAS, rows(strip, part), octet_bytes(strip.data + 34, part));
  }
  static ALWAYS_INLINE Sixteen scales(Stored strip) {
    return odd_multiples(sixteen_nibbles(strip.data + 74), half_at(strip.data) / 8);
  }
};

// The scale, 64 indices, then per run a word of signs and scale.
struct IQ3_XXS : RowsOfFour<98, 62, 256> {
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    const uint8_t* signs = strip.data + 66 + 8 * PIECES * part;
    return with_signs_of_runs<4>(BIAS, rows(strip, part), Bytes(each_word_twice(signs)), signs);
  }
  static ALWAYS_INLINE Eight scales(Stored strip) {
    EightWords words;
    std::memcpy(&words, strip.data + 66, sizeof words);
    return odd_multiples(words, half_at(strip.data) / 4);
  }
};

// The scale, 64 indices, 8 bytes of their top bits, 32 of signs, 8 scale nibbles.
struct IQ3_S : RowsOfFour<110, 15, 512> {
  static ALWAYS_INLINE Shorts indices(Stored strip, int vector) {
    const Shorts tops = repeat_shorts<8>(strip.data + 66 + 2 * PIECES * (vector / 2));
    return RowsOfFour::indices(strip, vector) |
           index_tops<1>(tops, [&](int i) { return vector % 2 * 8 + i; });
  }
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    return with_signs(BIAS, rows(strip, part), octet_bytes(strip.data + 74, part));
  }
  static ALWAYS_INLINE Eight scales(Stored strip) {
    return odd_multiples(nibbles_at(strip.data + 106), half_at(strip.data));
  }
};

// Grid values of -1, 0 or 1, which the codebook has raised by 1, shifted by an eighth. E::words has
// a word for each run that ends in its three-bit scale and, above that, the sign of its shift.
template <class E, int BYTES, int ROWS>
struct ShiftedTernary : RowsOfEight<BYTES, 32, 0, 2, 0, ROWS> {
  static ALWAYS_INLINE Part codes(Stored strip, int part) { return E::rows(strip, part); }
  static ALWAYS_INLINE Eight scales(Stored strip) {
    EightWords words;
    E::words(strip, words);
    return odd_multiples(words & 0x7FFFFFFF, half_at(strip.data));
  }
  static ALWAYS_INLINE Eight offsets(Stored strip) {
    constexpr uint32_t AN_EIGHTH = 0x3E000000;
    EightWords words;
    E::words(strip, words);
    const EightWords shifts = (words & 0x80000000) | AN_EIGHTH;
    return scales(strip) * (read<Eight>(&shifts) - 1.f);
  }
};

// The scale, 32 indices, then per run a short of the indices' top bits, the scale and the sign.
struct IQ1_S : ShiftedTernary<IQ1_S, 50, 2048> {
  static ALWAYS_INLINE Shorts indices(Stored strip, int part) {
    const Shorts runs = repeat_shorts<4>(strip.data + 34 + 4 * PIECES * part);
    return octet_bytes(strip.data + 2, part) |
           index_tops<3>(runs, [](int octet) { return octet % 4 * 3; });
  }
  static ALWAYS_INLINE void words(Stored strip, EightWords& out) {
    const Eight raised = eight_brains(read<EightShorts>(strip.data + 34));
    std::memcpy(&out, &raised, sizeof out);
  }
};

// The scale, 32 indices, 8 nibbles.
struct IQ1_XXXS : ShiftedTernary<IQ1_XXXS, 38, 256> {
  static ALWAYS_INLINE Shorts indices(Stored strip, int part) {
    return octet_bytes(strip.data + 2, part);
  }
  static ALWAYS_INLINE void words(Stored strip, EightWords& out) {
    out = (EightWords{} + read<uint32_t>(strip.data + 34))
          << EightWords{28, 24, 20, 16, 12, 8, 4, 0};
  }
};

// 32 indices; 32 nibbles of their top bits and shifts; four shorts, each of four three-bit scales
// and a quarter of the scale. Shifts change every eight weights, so codes count in eighths.
struct IQ1_M : RowsOfEight<56, 16, 0, 18, 9, 2048> {
  static ALWAYS_INLINE Shorts nibbles(Stored strip, int part) {
    const Shorts runs = repeat_shorts<4>(strip.data + 32 + 4 * PIECES * part);
    return index_tops<4>(runs, [](int octet) { return octet % 4 * 4; });
  }
  static ALWAYS_INLINE Shorts indices(Stored strip, int part) {
    return octet_bytes(strip.data, part) | (nibbles(strip, part) & 0x700);
  }
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    const Part values = rows(strip, part);
    const Shorts shifts = ~nibbles(strip, part) >> 10 & 2;
    return part_of([&](int group) {
      return Bytes(Words(values.groups[group]) << 3) | over_octets(shifts, group);
    });
  }
  static ALWAYS_INLINE Sixteen scales(Stored strip) {
    const uint64_t shorts = read<uint64_t>(strip.data + 48);
    const uint16_t scale = ((shorts & 0xF000F000F000F000) >> 12) * 0x0001001001001000 >> 48;
    const auto eight = [&](uint64_t two) {
      two = (two & 0xFFF) | (two & 0x0FFF0000) << 16;
      two = (two | two << 10) & 0x003F003F003F003F;
      return (two | two << 5) & each_byte(7);
    };
    const TwoOctets steps{eight(shorts), eight(shorts >> 32)};
    return odd_multiples(Piece(steps), half_at(&scale) / 8);
  }
};

}  // namespace
}  // namespace headrace
