// Encodings whose blocks hold 64 weights or fewer.
#pragma once

#include "strip.h"

namespace headrace {
namespace {

constexpr int8_t NONLINEAR_VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};
constexpr int8_t DOUBLED_E2M1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// The piece that starts `at` bytes into the first or the second of each band's two blocks.
template <int BLOCK_BYTES>
ALWAYS_INLINE Bytes of_blocks(const uint8_t* at, int part, int block) {
  return pieces(at + block * BLOCK_BYTES, part, [](int band) { return 2 * band * BLOCK_BYTES; });
}

// Each block has its first group in 16 low nibbles, and its second in the high ones.
template <int BLOCK_BYTES>
ALWAYS_INLINE Part split_nibbles(const uint8_t* at, int part) {
  const Bytes blocks[] = {of_blocks<BLOCK_BYTES>(at, part, 0), of_blocks<BLOCK_BYTES>(at, part, 1)};
  return part_of([&](int group) { return field(blocks[group / 2], group % 2 * 4, 4); });
}

// Each byte has a weight in its low nibble, and the next in its high one.
ALWAYS_INLINE Part paired_nibbles(const uint8_t* at, int part) {
  const auto [early, late] = piece_pairs(at, part);
  return part_of(nibbles_by<uint8_t>(early), nibbles_by<uint8_t>(late));
}

// 32 fifth bits, then the nibbles.
template <int BLOCK_BYTES>
ALWAYS_INLINE Part five_bit_codes(const uint8_t* at, int part) {
  const Part low = split_nibbles<BLOCK_BYTES>(at + 4, part);
  return part_of([&](int group) {
    const Bytes fifths = of_blocks<BLOCK_BYTES>(at, part, group / 2);
    const int first = group % 2 * 2;
    return low.groups[group] | where_bits(fill_octets(fifths, first, first + 1), 16);
  });
}

template <int BLOCK_BYTES>
ALWAYS_INLINE Part whole_bytes(const uint8_t* at, int part, uint8_t bias) {
  return part_of([&](int group) {
    return of_blocks<BLOCK_BYTES>(at + group % 2 * 16, part, group / 2) + bias;
  });
}

// Each block starts with its scale, a half.
template <int BLOCK_BYTES, int LOWEST, int HIGHEST, int ZERO = 0>
struct ScaledBlocks : Codes<STRIP_RUNS * BLOCK_BYTES, 32, LOWEST, HIGHEST, ZERO> {
  static ALWAYS_INLINE Eight halves_at(Stored strip, int offset) {
    return eight_halves(gather_shorts<STRIP_RUNS * BLOCK_BYTES>(
        strip.data, [&](int run) { return run * BLOCK_BYTES + offset; }));
  }
  static ALWAYS_INLINE Eight scales(Stored strip) { return halves_at(strip, 0); }
};

// The offset follows the scale.
template <int BLOCK_BYTES, int HIGHEST>
struct OffsetBlocks : ScaledBlocks<BLOCK_BYTES, 0, HIGHEST> {
  static ALWAYS_INLINE Eight offsets(Stored strip) { return OffsetBlocks::halves_at(strip, 2); }
};

struct Q4_0 : ScaledBlocks<18, 0, 15, 8> {
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    return split_nibbles<18>(strip.data + 2, part);
  }
};

struct Q4_1 : OffsetBlocks<20, 15> {
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    return split_nibbles<20>(strip.data + 4, part);
  }
};

struct Q5_0 : ScaledBlocks<22, 0, 31, 16> {
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    return five_bit_codes<22>(strip.data + 2, part);
  }
};

struct Q5_1 : OffsetBlocks<24, 31> {
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    return five_bit_codes<24>(strip.data + 4, part);
  }
};

struct Q8_0 : ScaledBlocks<34, -128, 127> {
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    return whole_bytes<34>(strip.data + 2, part, BIAS);
  }
};

struct IQ4_NL : ScaledBlocks<18, -127, 113> {
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    return look_up(NONLINEAR_VALUES, BIAS, split_nibbles<18>(strip.data + 2, part));
  }
};

// Half of each of eight E8M0 scales. The smallest, below 1e-38, counts as 0.
ALWAYS_INLINE Eight halved_powers(EightShorts exponents) {
  return eight_brains(exponents << 7) * 0.5f;
}

// Each 17-byte block starts with the biased exponent of its scale.
struct MXFP4 : Codes<STRIP_RUNS * 17, 32, -12, 12> {
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    return look_up(DOUBLED_E2M1, BIAS, split_nibbles<17>(strip.data + 1, part));
  }
  static ALWAYS_INLINE Eight scales(Stored strip) {
    const EightShorts around =
        gather_shorts<BYTES>(strip.data, [](int run) { return run * 17 & ~1; });
    const EightShorts in_low_byte{255, 0, 255, 0, 255, 0, 255, 0};
    return halved_powers((around & in_low_byte) | (around >> 8 & ~in_low_byte));
  }
};

struct FP4 : Codes<128, 32, -12, 12> {
  static constexpr int SCALE_BYTES = 8;

  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    return look_up(DOUBLED_E2M1, BIAS, paired_nibbles(strip.data, part));
  }
  static ALWAYS_INLINE Eight scales(Stored strip) {
    const Piece exponents = Piece(TwoOctets{read<uint64_t>(strip.scales)});
    return halved_powers(EightShorts(interleave<uint8_t>(exponents, Piece{}).low));
  }
};

struct NVFP4 : Codes<128, 16, -12, 12> {
  static constexpr int SCALE_BYTES = 16;

  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    return look_up(DOUBLED_E2M1, BIAS, paired_nibbles(strip.data, part));
  }
  static ALWAYS_INLINE Sixteen scales(Stored strip) {
    return sixteen_quarters(read<Piece>(strip.scales)) * (QUARTER_SCALE / 2);
  }
};

// Each 36-byte block has four FP8 scales, then four groups of 16 in split nibbles.
struct GGML_NVFP4 : Codes<4 * 36, 16, -12, 12> {
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    const auto run = [&](int at) {
      return nibbles_by<uint64_t>(
          pieces(strip.data + at, part, [](int band) { return 36 * band; }));
    };
    return look_up(DOUBLED_E2M1, BIAS, part_of(run(4), run(20)));
  }
  static ALWAYS_INLINE Sixteen scales(Stored strip) {
    const auto of = [&](int band) -> uint64_t { return read<uint32_t>(strip.data + 36 * band); };
    const TwoOctets all{of(0) | of(1) << 32, of(2) | of(3) << 32};
    return sixteen_quarters(Piece(all)) * (QUARTER_SCALE / 2);
  }
};

// Each 18-byte block has a scale, then 64 codes in order.
struct Q2_0 : Codes<4 * 18, 32, 0, 3, 1> {
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    return bit_pairs_by<uint8_t, uint16_t>(
        pieces(strip.data + 2, part, [](int band) { return 18 * band; }));
  }
  static ALWAYS_INLINE Eight scales(Stored strip) {
    const auto of = [&](int band) -> uint64_t { return read<uint16_t>(strip.data + 18 * band); };
    const TwoOctets four{of(0) | of(1) << 16 | of(2) << 32 | of(3) << 48};
    return eight_halves(EightShorts(interleave<uint16_t>(four, four).low));
  }
};

}  // namespace
}  // namespace headrace
