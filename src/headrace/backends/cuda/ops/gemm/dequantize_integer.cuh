// ggml's integer encodings: blocks of 32 or 64, and the K family's blocks of 256.
#pragma once
#include "dequantize.cuh"

struct Q8_0 : Blocks<32, 34> {
  static DEVICE void dequantize(At at, auto& out) {
    const u8* from = block(at);
    const half2 scale = load_u16(from) * 0x00010001u;
    const auto codes = load_words<8, 2>(from + 2);
#pragma unroll
    for (int q = 0; q < 8; ++q) put<SIGNED>(out, q, codes[q], scale);
  }
};

// A scale, a minimum if HAS_MINIMUM, 32 fifth bits if BITS is 5, then 32 nibbles.
template <int BITS, bool HAS_MINIMUM>
struct SmallBlocks : Blocks<32, 2 + 2 * HAS_MINIMUM + 4 * BITS> {
  static DEVICE void dequantize(At at, auto& out) {
    constexpr int HEADER = HAS_MINIMUM ? 4 : 2;
    const u8* from = SmallBlocks::block(at);
    const half2 scale = load_u16(from) * 0x00010001u;
    const half2 minimum = HAS_MINIMUM ? load_u16(from + 2) * 0x00010001u : 0;
    const u32 fifth = BITS == 5 ? load_words<1, HEADER>(from + HEADER)[0] : 0;
    const auto codes = load_words<4, HEADER>(from + HEADER + 4 * (BITS - 4));
#pragma unroll
    for (int q = 0; q < 8; ++q) {
      const u32 values = split_nibbles(codes, q) | spread_bits(fifth >> 4 * q) << 4;
      if constexpr (HAS_MINIMUM) put<0>(out, q, values, scale, minimum);
      else put<1 << (BITS - 1)>(out, q, values, scale);
    }
  }
};
using Q4_0 = SmallBlocks<4, false>;
using Q4_1 = SmallBlocks<4, true>;
using Q5_0 = SmallBlocks<5, false>;
using Q5_1 = SmallBlocks<5, true>;

// A scale, then 64 codes of two bits in order. A code left at bit 2 of a float16 under the exponent
// of 256 counts in ones, as one at bit 0 does under that of 1024.
struct Q2_0 : Blocks<64, 18> {
  static DEVICE void dequantize(At at, Dequantized& out) {
    constexpr half2 BASE = 0x5c006400, ZERO = BASE + 0x00040001;
    const u8* from = block(at);
    const half2 scale = load_u16(from) * 0x00010001u;
    const auto codes = load_words<2, 2>(from + 2 + at.group % 2 * 8);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const u32 twice = __byte_perm(codes[i / 8], 0, i / 4 % 2 ? 0x3232 : 0x1010);
      out[i] = multiply2(subtract2((twice >> i % 4 * 4 & 0x000c0003u) | BASE, ZERO), scale);
    }
  }
};

// Two float16 factors, eight 6-bit scales and minimums in 12 bytes, fifth bits if any, nibbles.
template <int BITS>
struct KBlocks : Blocks<256, 16 + 32 * BITS> {
  static constexpr bool WIDE = true;
  static DEVICE void dequantize(At at, auto& out) {
    const auto header = load_words<4, 16>(at.codes);
    // The group's scale and minimum side by side, raised as in `bytes_to_halves`.
    const bool late = at.group >= 4;
    const u32 of_both = 0x0400 + 0x0101 * (at.group % 4);
    const u32 own = __byte_perm(header[1], header[2], of_both);
    const u32 rest = __byte_perm(header[3], header[3] >> 4, of_both);
    const u32 raised = (own >> 2 * late & (late ? 0x00300030 : 0x003f003f)) |
                       (rest & (late ? 0x000f000f : 0)) | 0x64006400;
    const half2 counts = subtract2(raised, 0x64006400);
    const float step = to_float((half)header[0]) * to_float((half)counts);
    const float minimum = to_float((half)(header[0] >> 16)) * to_float((half)(counts >> 16));
    // Centred codes keep the two float16 roundings small beside the weights.
    constexpr int CENTRE = 1 << (BITS - 1);
    const float offset = CENTRE * step - minimum;
    const auto low = load_words<8, 16>(at.codes + 16 + 32 * (BITS - 4) + at.group / 2 * 32);
    Words<8> fifth{};
    if constexpr (BITS == 5) fifth = load_words<8, 16>(at.codes + 16);
#pragma unroll
    for (int q = 0; q < 8; ++q) {
      if constexpr (BITS == 5) {
        const u32 top = __funnelshift_r(fifth[q], fifth[q], at.group + 28) & each_byte(16);
        put<CENTRE>(out, q, (low[q] >> at.group % 2 * 4 & each_byte(15)) | top, step, offset);
      } else {
        put_nibbles<CENTRE>(out, q, low[q], at.group % 2, step, offset);
      }
    }
  }
};
using Q4_K = KBlocks<4>;
using Q5_K = KBlocks<5>;

struct Q6_K : Blocks<256, 210> {
  static DEVICE void dequantize(At at, auto& out) {
    const int side = at.group / 4, part = at.group % 4;
    const auto low = load_words<8, 2>(at.codes + side * 64 + part % 2 * 32);
    const auto high = load_words<8, 2>(at.codes + 128 + side * 32);
    const float factor = load_half(at.codes + 208);
    const u32 steps = load_u16(at.codes + 192 + 2 * at.group);
    const half2 scales[2] = {both(factor * (signed char)steps),
                             both(factor * (signed char)(steps >> 8))};
#pragma unroll
    for (int q = 0; q < 8; ++q) {
      const u32 top = __funnelshift_r(high[q], high[q], 2 * part + 28) & each_byte(0x30);
      put<32>(out, q, (low[q] >> part / 2 * 4 & each_byte(15)) | top, scales[q / 4]);
    }
  }
};

struct Q2_K : Blocks<256, 84> {
  static DEVICE void dequantize(At at, auto& out) {
    const auto codes = load_words<8, 4>(at.codes + 16 + at.group / 4 * 32);
    const float step = load_half(at.codes + 80), minimum = load_half(at.codes + 82);
#pragma unroll
    for (int q = 0; q < 8; ++q) {
      const u32 packed = at.codes[2 * at.group + q / 4];
      const u32 values = codes[q] >> at.group % 4 * 2 & each_byte(3);
      put<0>(out, q, values, both(step * (packed & 15)), both(-minimum * (packed >> 4)));
    }
  }
};

struct Q3_K : Blocks<256, 110> {
  static DEVICE void dequantize(At at, auto& out) {
    const auto third = load_words<8, 2>(at.codes);
    const auto low = load_words<8, 2>(at.codes + 32 + at.group / 4 * 32);
    const float factor = load_half(at.codes + 108);
#pragma unroll
    for (int q = 0; q < 8; ++q) {
      const int i = 2 * at.group + q / 4;
      const int step =
          (at.codes[96 + i % 8] >> i / 8 * 4 & 15) | (at.codes[104 + i % 4] >> i / 4 * 2 & 3) << 4;
      const u32 values =
          (low[q] >> at.group % 4 * 2 & each_byte(3)) | (third[q] >> at.group & each_byte(1)) << 2;
      put<4>(out, q, values, both(factor * (step - 32)));
    }
  }
};
