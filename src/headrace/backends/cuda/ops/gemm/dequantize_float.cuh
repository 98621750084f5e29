// Floating-point encodings.
#pragma once
#include "dequantize.cuh"

// Plain floats are aligned and too wide for shared memory, so they are read where they lie.
template <int BYTES>
struct PlainFloats : Blocks<1, BYTES> {
  static constexpr bool STAGED = false;
};

struct F32 : PlainFloats<4> {
  static DEVICE float value(const u8* from) { return *reinterpret_cast<const float*>(from); }
  static DEVICE void dequantize_eight(const u8* from, half2* out) {
    const auto words = load_words<8, 16>(from);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      out[i] = to_half2(__uint_as_float(words[2 * i]), __uint_as_float(words[2 * i + 1]));
  }
};

struct F16 : PlainFloats<2> {
  static DEVICE float value(const u8* from) { return load_half(from); }
  static DEVICE void dequantize_eight(const u8* from, half2* out) {
    const auto words = load_words<4, 16>(from);
#pragma unroll
    for (int i = 0; i < 4; ++i) out[i] = words[i];
  }
};

struct BF16 : PlainFloats<2> {
  static DEVICE float value(const u8* from) { return __uint_as_float(load_u16(from) << 16); }
  static DEVICE void dequantize_eight(const u8* from, half2* out) {
    const auto words = load_words<4, 16>(from);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      out[i] = to_half2(__uint_as_float(words[i] << 16), __uint_as_float(words[i] & 0xffff0000u));
  }
};

// Only for scales.
struct E8M0 : Blocks<1, 1> {
  static DEVICE float value(const u8* from) { return __uint_as_float((u32)*from << 23); }
};

// Two E4M3 codes, in bytes 1 and 3, as float16 values 256 times too small.
DEVICE half2 e4m3_pair(u32 codes) { return (codes & 0x80008000u) | (codes >> 1 & 0x3f803f80u); }

struct FP8 : Blocks<1, 1> {
  static constexpr bool WIDE = true;
  static constexpr float GAIN = 256.0f;
  static DEVICE void dequantize(At at, Dequantized& out) {
    const auto codes = load_words<8, 16>(block(at));
#pragma unroll
    for (int i = 0; i < 16; ++i)
      out[i] = e4m3_pair(__byte_perm(codes[i / 2], 0, i % 2 ? 0x3424 : 0x1404));
  }
};

template <class Scale, int TILE_ROWS, int TILE_COLUMNS>
struct ScaledFP8 : FP8 {
  static constexpr float GAIN = 1.0f;
  static DEVICE i64 scale_offset(int row, int columns) {
    return (i64)(row / TILE_ROWS) * ceil_div(columns, TILE_COLUMNS) * Scale::BLOCK_BYTES;
  }
  static DEVICE void dequantize(At at, Dequantized& out) {
    const int tile = (at.panel * PANEL + at.group * GROUP) / TILE_COLUMNS;
    const half2 scale = both(FP8::GAIN * Scale::value(at.scales + tile * Scale::BLOCK_BYTES));
    FP8::dequantize(at, out);
#pragma unroll
    for (int i = 0; i < 16; ++i) out[i] = multiply2(out[i], scale);
  }
};

// An E2M1 code moved into a float16's lowest exponent bits is its value times 2^-14. The scale
// makes up 2^7 of that, as much as it can without overflowing.
struct NVFP4 : Blocks<16, 8> {
  static constexpr bool WIDE = true;
  static constexpr int STAGED_SCALE_BYTES = 16;
  static constexpr float GAIN = 128.0f;
  static DEVICE i64 scale_offset(int row, int columns) { return (i64)row * (columns / 16); }
  static DEVICE void dequantize(At at, Dequantized& out) {
    const auto codes = load_words<4, 16>(block(at));
    const u32 stored = __byte_perm(load_u16(at.scales + 2 * at.group), 0, 0x1404);
    const half2 scales = multiply2(e4m3_pair(stored), both(32768.0f));
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const u32 moved = __byte_perm(codes[i / 4], 0, 0x4440 + i % 4) * 0x00200200u;
      const half2 values = (moved & 0x0e000e00u) | (moved * 8 & 0x80008000u);
      out[i] = multiply2(values, __byte_perm(scales, 0, i < 8 ? 0x1010 : 0x3232));
    }
  }
};

// Four FP8 scales, then four groups of 16, each with weights j and j + 8 in one byte. The codes
// and scales become float16 as NVFP4's do.
struct GGML_NVFP4 : Blocks<64, 36> {
  static constexpr float GAIN = NVFP4::GAIN;
  static DEVICE void dequantize(At at, Dequantized& out) {
    const u8* from = block(at);
    const auto codes = load_words<4, 4>(from + 4 + at.group % 2 * 16);
    const u32 stored = __byte_perm(load_u16(from + at.group % 2 * 2), 0, 0x1404);
    const half2 scales = multiply2(e4m3_pair(stored), both(32768.0f));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 bytes = __byte_perm(codes[i / 2], 0, i % 2 ? 0x3424 : 0x1404);
      const half2 scale = __byte_perm(scales, 0, i < 4 ? 0x1010 : 0x3232);
      const int first = i / 4 * 8 + i % 4;
      out[first] = multiply2((bytes << 1 & 0x0e000e00u) | (bytes << 4 & 0x80008000u), scale);
      out[first + 4] = multiply2((bytes >> 3 & 0x0e000e00u) | (bytes & 0x80008000u), scale);
    }
  }
};

// The four E2M1 codes in a word's early or late half, each as the high byte of a float16 whose low
// byte is zero.
DEVICE u32 e2m1_high_bytes(u32 codes, bool late) {
  const u32 sizes = __byte_perm(0x3e3c3800, 0x46444240, (codes & 0x77777777) >> 16 * late);
  return sizes | (__byte_perm(codes << 4, codes, late ? 0x7362 : 0x5140) & each_byte(0x80));
}

// A power-of-two scale byte, then 32 E2M1 codes.
struct MXFP4 : Blocks<32, 17> {
  static DEVICE void dequantize(At at, Dequantized& out) {
    const half2 scale = both(E8M0::value(block(at)));
    const auto codes = load_words<4, 1>(block(at) + 1);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 bytes = e2m1_high_bytes(codes[i / 2], i % 2);
      out[i] = multiply2(__byte_perm(bytes, 0, 0x2404), scale);
      out[i + 8] = multiply2(__byte_perm(bytes, 0, 0x3414), scale);
    }
  }

  // The table has twice the value of each code, plus 12.
  static DEVICE void dequantize(At at, Integers& out) {
    const half2 scale = both(0.5f * E8M0::value(block(at)));
    const auto codes = load_words<4, 1>(block(at) + 1);
#pragma unroll
    for (int q = 0; q < 8; ++q)
      put<12>(out, q,
              look_up(split_nibbles(codes, q), 0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608),
              scale);
  }
};

// The same with the codes in order, and the scales apart.
struct FP4 : Blocks<32, 16> {
  static constexpr bool WIDE = true;
  static constexpr int STAGED_SCALE_BYTES = 8;
  static DEVICE i64 scale_offset(int row, int columns) { return (i64)row * (columns / 32); }
  static DEVICE void dequantize(At at, Dequantized& out) {
    const half2 scale = both(E8M0::value(at.scales + at.group));
    const auto codes = load_words<4, 16>(block(at));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 bytes = e2m1_high_bytes(codes[i / 2], i % 2);
      out[2 * i] = multiply2(__byte_perm(bytes, 0, 0x1404), scale);
      out[2 * i + 1] = multiply2(__byte_perm(bytes, 0, 0x3424), scale);
    }
  }
};
