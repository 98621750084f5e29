// ggml's codebook encodings. "codebooks.cuh" is generated from checkpoint/codebooks.py: each grid
// as words of four bytes, magnitudes as they are and the ternary grids plus one.
#pragma once
#include "codebooks.cuh"
#include "dequantize.cuh"

DEVICE void put_nonlinear(auto& out, const Words<4>& codes, half2 scale) {
#pragma unroll
  for (int q = 0; q < 8; ++q) {
    const u32 values = look_up(split_nibbles(codes, q), IQ4_WORDS);
    put<128>(out, q, values, scale);
  }
}

struct IQ4_NL : Blocks<32, 18> {
  static DEVICE void dequantize(At at, auto& out) {
    put_nonlinear(out, load_words<4, 2>(block(at) + 2), load_u16(block(at)) * 0x00010001u);
  }
};

struct IQ4_XS : Blocks<256, 136> {
  static DEVICE void dequantize(At at, auto& out) {
    const auto header = load_words<2, 8>(at.codes);
    const int step = (header[1] >> 4 * at.group & 15) | (header[0] >> (16 + 2 * at.group) & 3) << 4;
    const half2 scale = both(to_float((half)header[0]) * (step - 32));
    put_nonlinear(out, load_words<4, 8>(at.codes + 8 + 16 * at.group), scale);
  }
};

// Eight weights from two words of magnitudes (1 to 127) and eight sign bits.
DEVICE void put_signed(auto& out, int octet, u32 first, u32 second, u32 signs, half2 scale) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const u32 negative = spread_bits(signs >> 4 * i);
    const u32 values = ((i ? second : first) ^ each_byte(128) ^ negative * 255) + negative;
    put<128>(out, 2 * octet + i, values, scale);
  }
}

// Seven stored signs; the eighth makes the count of negative ones even.
DEVICE u32 even_signs(u32 bits) { return (bits & 127) | (__popc(bits & 127) & 1) << 7; }

struct IQ2_XXS : Blocks<256, 66> {
  static DEVICE void dequantize(At at, auto& out) {
    const auto words = load_words<2, 2>(at.codes + 2 + 8 * at.group);
    const half2 scale = both(load_half(at.codes) * (0.5f + (words[1] >> 28)) * 0.25f);
#pragma unroll
    for (int o = 0; o < 4; ++o) {
      const uint2 entry = IQ2_XXS_GRID[byte_of(words[0], o)];
      put_signed(out, o, entry.x, entry.y, even_signs(words[1] >> 7 * o), scale);
    }
  }
};

struct IQ2_XS : Blocks<256, 74> {
  static DEVICE void dequantize(At at, auto& out) {
    const float factor = 0.25f * load_half(at.codes);
    const u32 steps = at.codes[66 + at.group];
#pragma unroll
    for (int o = 0; o < 4; ++o) {
      const u32 code = load_u16(at.codes + 2 + 8 * at.group + 2 * o);
      const uint2 entry = IQ2_XS_GRID[code & 511];
      const half2 scale = both(factor * (0.5f + (steps >> o / 2 * 4 & 15)));
      put_signed(out, o, entry.x, entry.y, even_signs(code >> 9), scale);
    }
  }
};

struct IQ2_S : Blocks<256, 82> {
  static DEVICE void dequantize(At at, auto& out) {
    const float factor = 0.25f * load_half(at.codes);
    const u32 low = load_words<1, 2>(at.codes + 2 + 4 * at.group)[0];
    const u32 signs = load_words<1, 2>(at.codes + 34 + 4 * at.group)[0];
    const u32 high = at.codes[66 + at.group], steps = at.codes[74 + at.group];
#pragma unroll
    for (int o = 0; o < 4; ++o) {
      const uint2 entry = IQ2_S_GRID[byte_of(low, o) | (high >> 2 * o & 3) << 8];
      const half2 scale = both(factor * (0.5f + (steps >> o / 2 * 4 & 15)));
      put_signed(out, o, entry.x, entry.y, byte_of(signs, o), scale);
    }
  }
};

struct IQ3_XXS : Blocks<256, 98> {
  static DEVICE void dequantize(At at, auto& out) {
    const auto codes = load_words<2, 2>(at.codes + 2 + 8 * at.group);
    const u32 signs = load_words<1, 2>(at.codes + 66 + 4 * at.group)[0];
    const half2 scale = both(load_half(at.codes) * (0.5f + (signs >> 28)) * 0.5f);
    const auto entry = [&](int q) { return IQ3_XXS_GRID[byte_of(codes[q / 4], q % 4)]; };
#pragma unroll
    for (int o = 0; o < 4; ++o)
      put_signed(out, o, entry(2 * o), entry(2 * o + 1), even_signs(signs >> 7 * o), scale);
  }
};

struct IQ3_S : Blocks<256, 110> {
  static DEVICE void dequantize(At at, auto& out) {
    const auto low = load_words<2, 2>(at.codes + 2 + 8 * at.group);
    const u32 high = at.codes[66 + at.group];
    const u32 signs = load_words<1, 2>(at.codes + 74 + 4 * at.group)[0];
    const u32 step = at.codes[106 + at.group / 2] >> at.group % 2 * 4 & 15;
    const half2 scale = both(load_half(at.codes) * (1 + 2 * step));
    const auto entry = [&](int q) {
      return IQ3_S_GRID[byte_of(low[q / 4], q % 4) | (high >> q & 1) << 8];
    };
#pragma unroll
    for (int o = 0; o < 4; ++o)
      put_signed(out, o, entry(2 * o), entry(2 * o + 1), byte_of(signs, o), scale);
  }
};

// Eight weights (g + delta) * factor * (2 * step + 1), where delta is an eighth, negative if
// `down`.
DEVICE void put_ternary(auto& out, int octet, uint2 entry, float factor, u32 step, bool down) {
  const float scale = factor * (2 * (step & 7) + 1);
  const half2 offset = both(scale * (down ? -0.125f : 0.125f));
  put<1>(out, 2 * octet, entry.x, both(scale), offset);
  put<1>(out, 2 * octet + 1, entry.y, both(scale), offset);
}

struct IQ1_S : Blocks<256, 50> {
  static DEVICE void dequantize(At at, auto& out) {
    const u32 low = load_words<1, 2>(at.codes + 2 + 4 * at.group)[0];
    const u32 high = load_u16(at.codes + 34 + 2 * at.group);
#pragma unroll
    for (int o = 0; o < 4; ++o) {
      const uint2 entry = IQ1_S_GRID[byte_of(low, o) | (high >> 3 * o & 7) << 8];
      put_ternary(out, o, entry, load_half(at.codes), high >> 12, high >> 15);
    }
  }
};

struct IQ1_M : Blocks<256, 56> {
  static DEVICE void dequantize(At at, Dequantized& out) {
    const u32 low = load_words<1, 4>(at.codes + 4 * at.group)[0];
    const u32 high = load_u16(at.codes + 32 + 2 * at.group);
    const u32 steps = load_u16(at.codes + 48 + at.group / 2 * 2) >> at.group % 2 * 6;
    // The block's factor is spread over the top nibbles of its four scale fields.
    const auto fields = load_words<2, 8>(at.codes + 48);
    const u32 factor = (fields[0] >> 12 & 0xf) | (fields[0] >> 24 & 0xf0) |
                       (fields[1] >> 4 & 0xf00) | (fields[1] >> 16 & 0xf000);
#pragma unroll
    for (int o = 0; o < 4; ++o) {
      const uint2 entry = IQ1_S_GRID[byte_of(low, o) | (high >> 4 * o & 7) << 8];
      put_ternary(out, o, entry, to_float((half)factor), steps >> o / 2 * 3, high >> 4 * o & 8);
    }
  }
};

struct IQ1_XXXS : Blocks<256, 38> {
  static DEVICE void dequantize(At at, auto& out) {
    const u32 codes = load_words<1, 2>(at.codes + 2 + 4 * at.group)[0];
    const u32 step = at.codes[34 + at.group / 2] >> at.group % 2 * 4;
#pragma unroll
    for (int o = 0; o < 4; ++o)
      put_ternary(out, o, IQ1_XXXS_GRID[byte_of(codes, o)], load_half(at.codes), step, step & 8);
  }
};
