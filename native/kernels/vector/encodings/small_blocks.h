// Encodings whose blocks hold 64 weights or fewer.
#pragma once

#include "strip.h"

namespace headrace {
namespace {

constexpr int8_t NONLINEAR_VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};
constexpr int8_t DOUBLED_E2M1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// Each block starts with its scale, a half.
template <int BLOCK_BYTES, int LOWEST, int HIGHEST, int ZERO = 0>
struct ScaledBlocks : Codes<STRIP_RUNS * BLOCK_BYTES, 32, LOWEST, HIGHEST, ZERO> {
  static ALWAYS_INLINE const uint8_t* block(Stored strip, int run) {
    return strip.data + run * BLOCK_BYTES;
  }
  static ALWAYS_INLINE Eight scales(Stored strip, int) {
    return eight_halves(strip.data, BLOCK_BYTES);
  }
};

// The offset follows the scale.
template <int BLOCK_BYTES, int HIGHEST>
struct OffsetBlocks : ScaledBlocks<BLOCK_BYTES, 0, HIGHEST> {
  static ALWAYS_INLINE Eight offsets(Stored strip, int) {
    return eight_halves(strip.data + 2, BLOCK_BYTES);
  }
};

// 32 fifth bits, then the nibbles.
ALWAYS_INLINE Bytes five_bit_codes(const uint8_t* at) {
  return split_nibbles(at + 4) | (bit_mask(read<uint32_t>(at)) & uint8_t{16});
}

struct Q4_0 : ScaledBlocks<18, 0, 15, 8> {
  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    return split_nibbles(block(strip, run) + 2);
  }
};

struct Q4_1 : OffsetBlocks<20, 15> {
  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    return split_nibbles(block(strip, run) + 4);
  }
};

struct Q5_0 : ScaledBlocks<22, 0, 31, 16> {
  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    return five_bit_codes(block(strip, run) + 2);
  }
};

struct Q5_1 : OffsetBlocks<24, 31> {
  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    return five_bit_codes(block(strip, run) + 4);
  }
};

struct Q8_0 : ScaledBlocks<34, -128, 127> {
  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    return read<Bytes>(block(strip, run) + 2);
  }
};

struct IQ4_NL : ScaledBlocks<18, -127, 113> {
  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    return look_up(NONLINEAR_VALUES, split_nibbles(block(strip, run) + 2));
  }
};

// Half of each of eight E8M0 scales. The smallest, below 1e-38, counts as 0.
ALWAYS_INLINE Eight halved_powers(const uint8_t* at, int stride) {
  uint8_t brains[2 * STRIP_RUNS];
  UNROLLED for (int run = 0; run < STRIP_RUNS; ++run) {
    write(brains + 2 * run, uint16_t(at[run * stride] << 7));
  }
  return eight_brains(brains) * 0.5f;
}

// Each 17-byte block starts with the biased exponent of its scale.
struct MXFP4 : Codes<STRIP_RUNS * 17, 32, -12, 12> {
  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    return look_up(DOUBLED_E2M1, split_nibbles(strip.data + run * 17 + 1));
  }
  static ALWAYS_INLINE Eight scales(Stored strip, int) { return halved_powers(strip.data, 17); }
};

struct FP4 : Codes<128, 32, -12, 12> {
  static constexpr int SCALE_BYTES = 8;

  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    return look_up(DOUBLED_E2M1, paired_nibbles(strip.data + 16 * run));
  }
  static ALWAYS_INLINE Eight scales(Stored strip, int) { return halved_powers(strip.scales, 1); }
};

struct NVFP4 : Codes<128, 16, -12, 12> {
  static constexpr int SCALE_BYTES = 16;

  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    return look_up(DOUBLED_E2M1, paired_nibbles(strip.data + 16 * run));
  }
  static ALWAYS_INLINE Eight scales(Stored strip, int part) {
    return eight_quarters(strip.scales + 8 * part) * (QUARTER_SCALE / 2);
  }
};

// Each 36-byte block has four FP8 scales, then four groups of 16 in split nibbles.
struct GGML_NVFP4 : Codes<4 * 36, 16, -12, 12> {
  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    const uint8_t* at = strip.data + run / 2 * 36 + 4 + run % 2 * 16;
    return look_up(DOUBLED_E2M1, swap_middle_octets(split_nibbles(at)));
  }
  static ALWAYS_INLINE Eight scales(Stored strip, int part) {
    const uint8_t* at = strip.data + part * 2 * 36;
    const uint64_t both = read<uint32_t>(at) | uint64_t{read<uint32_t>(at + 36)} << 32;
    return eight_quarters(reinterpret_cast<const uint8_t*>(&both)) * (QUARTER_SCALE / 2);
  }
};

// Each 18-byte block has a scale, then 64 codes in order.
struct Q2_0 : Codes<4 * 18, 32, 0, 3, 1> {
  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    return bit_pairs(strip.data + run / 2 * 18 + 2 + run % 2 * 8);
  }
  static ALWAYS_INLINE Eight scales(Stored strip, int) {
    uint8_t halves[2 * STRIP_RUNS];
    UNROLLED for (int run = 0; run < STRIP_RUNS; ++run) {
      write(halves + 2 * run, read<uint16_t>(strip.data + run / 2 * 18));
    }
    return eight_halves(halves, 2);
  }
};

}  // namespace
}  // namespace headrace
