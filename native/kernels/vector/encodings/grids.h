// Blocks of 256 weights that index a grid: rows of four or eight values (checkpoint/codebooks.py).
#pragma once

#include "strip.h"

namespace headrace {
namespace {

template <class IndexOf>
ALWAYS_INLINE Bytes rows_of_eight(Stored strip, IndexOf index_of) {
  const auto row = [&](int i) { return read<uint64_t>(strip.grid + 8 * size_t(index_of(i))); };
  return from_octets(row(0), row(1), row(2), row(3));
}

template <class IndexOf>
ALWAYS_INLINE Bytes rows_of_four(Stored strip, IndexOf index_of) {
  const auto row = [&](int i) { return read<uint32_t>(strip.grid + 4 * size_t(index_of(i))); };
  const auto pair = [&](int i) { return row(i) | uint64_t{row(i + 1)} << 32; };
  return from_octets(pair(0), pair(2), pair(4), pair(6));
}

ALWAYS_INLINE Bytes negate_where(uint32_t bits, Bytes values) {
  const Bytes mask = bit_mask(bits);
  return (values ^ mask) - mask;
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

// Each octet's seven signs are STRIDE bits after the last one's.
template <int STRIDE>
ALWAYS_INLINE Bytes negate_evenly(uint64_t signs, Bytes values) {
  const auto octet = [&](int i) { return EVEN_SIGNS.masks[signs >> STRIDE * i & 127]; };
  const Bytes mask = from_octets(octet(0), octet(1), octet(2), octet(3));
  return (values ^ mask) - mask;
}

ALWAYS_INLINE Eight odd_multiples(uint64_t steps, float unit) {
  return eight_bytes(2 * steps + each_byte(1)) * unit;
}

ALWAYS_INLINE uint64_t nibbles_at(const uint8_t* at) { return spread<4>(read<uint32_t>(at)); }

// The scale, then per run four indices and a word of signs and scale.
struct IQ2_XXS : Codes<66, 32, -43, 43> {
  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    const uint8_t* at = strip.data + 2 + 8 * run;
    return negate_evenly<7>(read<uint32_t>(at + 4),
                            rows_of_eight(strip, [&](int i) { return at[i]; }));
  }
  static ALWAYS_INLINE Eight scales(Stored strip, int) {
    const uint64_t steps = gather_bytes([&](int run) { return strip.data[9 + 8 * run] >> 4; });
    return odd_multiples(steps, half_at(strip.data) / 8);
  }
};

// The scale, 32 shorts of a nine-bit index and seven signs, 16 scale nibbles.
struct IQ2_XS : Codes<74, 16, -43, 43> {
  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    const uint64_t entries = read<uint64_t>(strip.data + 2 + 8 * run);
    return negate_evenly<16>(entries >> 9,
                             rows_of_eight(strip, [&](int i) { return entries >> 16 * i & 511; }));
  }
  static ALWAYS_INLINE Eight scales(Stored strip, int part) {
    return odd_multiples(nibbles_at(strip.data + 66 + 4 * part), half_at(strip.data) / 8);
  }
};

// The scale, 32 indices, 32 bytes of signs, 8 of the indices' top bits, 16 scale nibbles.
struct IQ2_S : Codes<82, 16, -43, 43> {
  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    const auto index = [&](int i) {
      return strip.data[2 + 4 * run + i] | (strip.data[66 + run] << (8 - 2 * i) & 0x300);
    };
    return negate_where(read<uint32_t>(strip.data + 34 + 4 * run), rows_of_eight(strip, index));
  }
  static ALWAYS_INLINE Eight scales(Stored strip, int part) {
    return odd_multiples(nibbles_at(strip.data + 74 + 4 * part), half_at(strip.data) / 8);
  }
};

// The scale, 64 indices, then per run a word of signs and scale.
struct IQ3_XXS : Codes<98, 32, -62, 62> {
  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    return negate_evenly<7>(
        read<uint32_t>(strip.data + 66 + 4 * run),
        rows_of_four(strip, [&](int i) { return strip.data[2 + 8 * run + i]; }));
  }
  static ALWAYS_INLINE Eight scales(Stored strip, int) {
    const uint64_t steps = gather_bytes([&](int run) { return strip.data[69 + 4 * run] >> 4; });
    return odd_multiples(steps, half_at(strip.data) / 4);
  }
};

// The scale, 64 indices, 8 bytes of their top bits, 32 of signs, 8 scale nibbles.
struct IQ3_S : Codes<110, 32, -15, 15> {
  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    const auto index = [&](int i) {
      return strip.data[2 + 8 * run + i] | (strip.data[66 + run] << (8 - i) & 0x100);
    };
    return negate_where(read<uint32_t>(strip.data + 74 + 4 * run), rows_of_four(strip, index));
  }
  static ALWAYS_INLINE Eight scales(Stored strip, int) {
    return odd_multiples(nibbles_at(strip.data + 106), half_at(strip.data));
  }
};

// Grid values of -1, 0 or 1, shifted by an eighth. E::nibbles gives each run's three-bit scale
// and, above it, the sign of its shift.
template <class E, int BYTES>
struct ShiftedTernary : Codes<BYTES, 32, -1, 1> {
  static ALWAYS_INLINE Eight scales(Stored strip, int) {
    return odd_multiples(E::nibbles(strip) & each_byte(7), half_at(strip.data));
  }
  static ALWAYS_INLINE Eight offsets(Stored strip, int) {
    const Eight signs = eight_bytes(E::nibbles(strip) & each_byte(8));
    return scales(strip, 0) * (signs * (-1.f / 32) + 0.125f);
  }
};

// The scale, 32 indices, then per run a short of the indices' top bits and the nibble.
struct IQ1_S : ShiftedTernary<IQ1_S, 50> {
  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    const uint32_t tops = read<uint16_t>(strip.data + 34 + 2 * run);
    return rows_of_eight(
        strip, [&](int i) { return strip.data[2 + 4 * run + i] | (tops >> 3 * i & 7) << 8; });
  }
  static ALWAYS_INLINE uint64_t nibbles(Stored strip) {
    return gather_bytes([&](int run) { return strip.data[35 + 2 * run] >> 4; });
  }
};

// The scale, 32 indices, 8 nibbles.
struct IQ1_XXXS : ShiftedTernary<IQ1_XXXS, 38> {
  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    return rows_of_eight(strip, [&](int i) { return strip.data[2 + 4 * run + i]; });
  }
  static ALWAYS_INLINE uint64_t nibbles(Stored strip) { return nibbles_at(strip.data + 34); }
};

// 32 indices; 32 nibbles of their top bits and shifts; four shorts, each of four three-bit scales
// and a quarter of the scale. Shifts change every eight weights, so codes count in eighths.
struct IQ1_M : Codes<56, 16, -9, 9> {
  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    const uint32_t tops = read<uint16_t>(strip.data + 32 + 2 * run);
    const Bytes values = rows_of_eight(
        strip, [&](int i) { return strip.data[4 * run + i] | (tops >> 4 * i & 7) << 8; });
    const auto shift = [&](int i) { return (tops >> 4 * i & 8) ? each_byte(0xFF) : each_byte(1); };
    return field(values, 0, 5, 3) + from_octets(shift(0), shift(1), shift(2), shift(3));
  }
  static ALWAYS_INLINE Eight scales(Stored strip, int part) {
    const uint64_t shorts = read<uint64_t>(strip.data + 48);
    const uint16_t scale = (shorts >> 12 & 0xF) | (shorts >> 24 & 0xF0) | (shorts >> 36 & 0xF00) |
                           (shorts >> 48 & 0xF000);
    const uint64_t steps =
        gather_bytes([&](int i) { return shorts >> (32 * part + 16 * (i / 4) + 3 * (i % 4)) & 7; });
    return odd_multiples(steps, half_at(&scale) / 8);
  }
};

}  // namespace
}  // namespace headrace
