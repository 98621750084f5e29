// What an encoding is to the matrix kernels, and the pieces encodings are written with.
//
// A row is read in panels of 256 weights. An encoding's `dequantize` turns one group of 32
// consecutive weights of a panel into float16, in order. If it does so through `put` alone, with
// one scale for every 16 weights or more, it can also leave them as `Integers`.
#pragma once
#include "common.cuh"

constexpr int PANEL = 256;
constexpr int GROUP = 32;

using Dequantized = half2[GROUP / 2];

// A group whose weights are (byte - bias) * scale + offset, for each half of it.
struct Integers {
  u32 bytes[GROUP / 4];
  float scales[2], offsets[2];
  int bias;
  bool has_offsets = false;
};

constexpr int SIGNED = -1;  // in place of a bias

struct At {
  const u8* codes;   // the panel's first block
  const u8* scales;  // the panel's scales if they are staged, else the row's
  int panel;
  int group;  // 0 to 7
};

template <int WEIGHTS, int BYTES>
struct Blocks {
  static constexpr int BLOCK_WEIGHTS = WEIGHTS;
  static constexpr int BLOCK_BYTES = BYTES;
  static constexpr bool STAGED = true;          // copied to shared memory before it is unpacked
  static constexpr bool WIDE = false;           // its codes are read 16 bytes at a time
  static constexpr int STAGED_SCALE_BYTES = 0;  // per panel, for scales stored apart
  static constexpr float GAIN = 1.0f;           // undoes a power of two left in by `dequantize`

  static DEVICE i64 scale_offset(int row, int columns) { return 0; }
  static DEVICE const u8* block(At at) { return at.codes + at.group * GROUP / WEIGHTS * BYTES; }
};

template <int N>
struct Words {
  u32 word[N];
  DEVICE u32& operator[](int i) { return word[i]; }
  DEVICE u32 operator[](int i) const { return word[i]; }
};

// N words from an address that is a multiple of ALIGN. Below 4 it reads up to a word further.
template <int N, int ALIGN>
DEVICE Words<N> load_words(const u8* from) {
  Words<N> words;
  if constexpr (ALIGN >= 16 && N % 4 == 0) {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const uint4 four = reinterpret_cast<const uint4*>(from)[i / 4];
      words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
  } else if constexpr (ALIGN >= 4) {
#pragma unroll
    for (int i = 0; i < N; ++i) words[i] = reinterpret_cast<const u32*>(from)[i];
  } else {
    const int skew = (int)((u64)from & 3);
    const u32* aligned = reinterpret_cast<const u32*>(from - skew);
#pragma unroll
    for (int i = 0; i < N; ++i) words[i] = __funnelshift_r(aligned[i], aligned[i + 1], 8 * skew);
  }
  return words;
}

DEVICE u32 load_u16(const u8* from) { return *reinterpret_cast<const u16*>(from); }
DEVICE float load_half(const u8* from) { return to_float((half)load_u16(from)); }
DEVICE half2 both(float x) { return to_half2(x, x); }
DEVICE constexpr u32 each_byte(u32 x) { return x * 0x01010101u; }
DEVICE u32 byte_of(u32 word, int i) { return word >> 8 * i & 0xff; }

// Moves bits 0 to 3 to bit 0 of bytes 0 to 3.
DEVICE u32 spread_bits(u32 bits) { return (bits & 15) * 0x00204081u & each_byte(1); }

// Four unsigned bytes less BIAS, exactly: a byte under the exponent 0x64 is the float16 1024 +
// byte.
template <int BIAS>
DEVICE void bytes_to_halves(u32 bytes, half2& first, half2& second) {
  constexpr half2 ZERO = (0x6400 + (BIAS == SIGNED ? 128 : BIAS)) * 0x00010001u;
  if constexpr (BIAS == SIGNED) bytes ^= each_byte(128);
  first = subtract2(__byte_perm(bytes, each_byte(0x64), 0x4140), ZERO);
  second = subtract2(__byte_perm(bytes, each_byte(0x64), 0x4342), ZERO);
}

// Weights 4 * quad to 4 * quad + 3 are (byte - BIAS) * scale.
template <int BIAS>
DEVICE void put(Dequantized& out, int quad, u32 bytes, half2 scale) {
  half2 first, second;
  bytes_to_halves<BIAS>(bytes, first, second);
  out[2 * quad] = multiply2(first, scale);
  out[2 * quad + 1] = multiply2(second, scale);
}

// The same, plus `offset`.
template <int BIAS>
DEVICE void put(Dequantized& out, int quad, u32 bytes, half2 scale, half2 offset) {
  half2 first, second;
  bytes_to_halves<BIAS>(bytes, first, second);
  out[2 * quad] = multiply_add2(first, scale, offset);
  out[2 * quad + 1] = multiply_add2(second, scale, offset);
}

template <int BIAS>
DEVICE void put(Dequantized& out, int quad, u32 bytes, float scale, float offset) {
  put<BIAS>(out, quad, bytes, both(scale), both(offset));
}

template <int BIAS>
DEVICE void put(Integers& out, int quad, u32 bytes, half2 scale) {
  out.bytes[quad] = bytes, out.scales[quad / 4] = to_float((half)scale), out.bias = BIAS;
}

template <int BIAS>
DEVICE void put(Integers& out, int quad, u32 bytes, float scale, float offset) {
  out.bytes[quad] = bytes, out.bias = 0, out.has_offsets = true;
  out.scales[quad / 4] = scale, out.offsets[quad / 4] = offset - BIAS * scale;
}

template <int BIAS>
DEVICE void put(Integers& out, int quad, u32 bytes, half2 scale, half2 offset) {
  put<BIAS>(out, quad, bytes, to_float((half)scale), to_float((half)offset));
}

// The same for the low or the high nibbles of four bytes, with no shift: under the exponent 0x54 a
// byte counts in sixteenths, from 64.
template <int BIAS>
DEVICE void put_nibbles(Dequantized& out, int quad, u32 bytes, bool high, float scale,
                        float offset) {
  const half2 zero = (high ? 0x5400 + 16 * BIAS : 0x6400 + BIAS) * 0x00010001u;
  bytes &= each_byte(high ? 0xf0 : 0x0f);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const half2 raised = __byte_perm(bytes, zero, i ? 0x5352 : 0x5150);
    out[2 * quad + i] = multiply_add2(subtract2(raised, zero), both(scale), both(offset));
  }
}

template <int BIAS>
DEVICE void put_nibbles(Integers& out, int quad, u32 bytes, bool high, float scale, float offset) {
  put<0>(out, quad, bytes & each_byte(high ? 0xf0 : 0x0f), high ? scale / 16 : scale,
         offset - BIAS * scale);
}

// Quad 0 to 7 of 16 bytes that hold weights 0 to 15 in their low nibbles and 16 to 31 in the high.
DEVICE u32 split_nibbles(const Words<4>& codes, int quad) {
  return codes[quad % 4] >> quad / 4 * 4 & each_byte(15);
}

// Replaces each of four bytes, 0 to 15, by that entry of a table of 16 bytes.
DEVICE u32 look_up(u32 bytes, u32 t0, u32 t1, u32 t2, u32 t3) {
  const u32 nibbles = __byte_perm(bytes | bytes >> 4, 0, 0x0020);
  const u32 low = __byte_perm(t0, t1, nibbles & 0x7777),
            high = __byte_perm(t2, t3, nibbles & 0x7777);
  return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
}
