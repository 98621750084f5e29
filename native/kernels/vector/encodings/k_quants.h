// Blocks of 256 weights with small integer scales under one half.
#pragma once

#include "small_blocks.h"

namespace headrace {
namespace {

// For each half of the strip, 32 bytes with two bits of each of its four runs.
ALWAYS_INLINE Bytes two_bit_codes(const uint8_t* at, int part, int group, int to = 0) {
  const Bytes all = pieces(at + group % 2 * 16, part, [](int band) { return band / 2 * 32; });
  if (to == 4) {  // one shift fewer than going down and up again
    const Words raised =
        Words(all) << vector_of<Words>([&](int i) { return (part * PIECES + i / 4) % 2 ? 0 : 4; });
    return field(Bytes(raised), 4 + (group & 2), 2, to);
  }
  return field(shift_bands_down(all, part, [](int band) { return band % 2 * 4; }), group & 2, 2,
               to);
}

// 32 bytes with one bit of each run.
ALWAYS_INLINE Bytes top_bits(const uint8_t* at, int part, int group, int to) {
  const Bytes all = in_each_piece(read<Piece>(at + group % 2 * 16));
  return field(shift_bands_down(all, part, [](int band) { return 2 * band; }), group / 2, 1, to);
}

// For each band, 32 bytes with a nibble of each of its runs.
ALWAYS_INLINE Bytes four_bit_codes(const uint8_t* at, int part, int group) {
  const auto [even, odd] = piece_pairs(at, part);
  return field(group % 2 ? odd : even, group / 2 * 4, 4);
}

// 16 bytes of scale and minimum nibbles, 64 of codes, the scale, the minimums' scale.
struct Q2_K : OneBlock<84, 16, 0, 3> {
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    return part_of([&](int group) { return two_bit_codes(strip.data + 16, part, group); });
  }
  static ALWAYS_INLINE Sixteen scales(Stored strip) {
    return sixteen_bytes(read<Piece>(strip.data) & 15) * half_at(strip.data + 80);
  }
  static ALWAYS_INLINE Sixteen offsets(Stored strip) {
    return sixteen_bytes(Piece(read<TwoOctets>(strip.data) >> 4) & 15) * -half_at(strip.data + 82);
  }
#ifdef HEADRACE_AVX2
  // Here unpacking takes most of a token's time. So a band's second run stays four times too large,
  // the groups' scales stay integers, and the block's two multiply whole sums.
  struct Unpacked {
    Part codes[PARTS];
    Shorts steps[PARTS];
    Sixteen minimums;
    Eight scale, minimum_scale;

    ALWAYS_INLINE void unpack(Stored strip) {
      const Bytes nibbles = in_each_piece(read<Piece>(strip.data));
      const auto lanes = [&](Bytes bytes, int part, int stride) {
        return shuffle(
            bytes, vector_of<Bytes>([&](int i) { return i % stride ? 0x80 : 8 * part + i / 4; }));
      };
      const auto eight = [&](int part) {
        return __builtin_convertvector(Ints(lanes(field(nibbles, 4, 4), part, 4)), Floats);
      };
      UNROLLED for (int part = 0; part < PARTS; ++part) {
        codes[part] = part_of(
            [&](int group) { return two_bit_codes(strip.data + 16, part, group, group & 2); });
        steps[part] = Shorts(lanes(nibbles & 15, part, 2));
      }
      minimums = {eight(0), eight(1)};
      const Eight both = eight_halves(EightShorts(_mm_set1_epi32(read<int32_t>(strip.data + 80))));
      scale = _mm256_moveldup_ps(both) * Eight{1, 1, .25f, .25f, 1, 1, .25f, .25f};
      minimum_scale = _mm256_movehdup_ps(both);
    }
    ALWAYS_INLINE Sixteen add_products(Sixteen sums, const Strip& input) const {
      const Sixteen dots =
          group_dots<CLASS>(codes, input.codes, steps) * read<Sixteen>(input.scales16);
      const Sixteen shifts = minimums * read<Sixteen>(input.sums16);
      return {sums.low + (dots.low + dots.high) * scale,
              sums.high - (shifts.low + shifts.high) * minimum_scale};
    }
  };
#endif
};

// 32 bytes of third bits, 64 of codes, 8 + 4 of six-bit scales, the scale.
struct Q3_K : OneBlock<110, 16, 0, 7, 4> {
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    return part_of([&](int group) {
      return two_bit_codes(strip.data + 32, part, group) | top_bits(strip.data, part, group, 2);
    });
  }
  static ALWAYS_INLINE Sixteen scales(Stored strip) {
    const uint64_t low = read<uint64_t>(strip.data + 96), tops = read<uint32_t>(strip.data + 104);
    const auto eight = [&](int shift) {
      return (low >> shift & each_byte(15)) | ((tops | (tops >> 2) << 32) >> shift & each_byte(3))
                                                  << 4;
    };
    return sixteen_bytes(Piece(TwoOctets{eight(0), eight(4)}) - 32) * half_at(strip.data + 108);
  }
};

// The scale, the minimums' scale, then eight six-bit scales and minimums in 12 bytes.
template <int BYTES, int HIGHEST>
struct SixBitScales : OneBlock<BYTES, 32, 0, HIGHEST> {
#ifdef HEADRACE_AVX512
  // The scales, then the minimums. Each lane takes the byte with its low four bits, and the byte
  // with its top two.
  static ALWAYS_INLINE Sixteen unpack(Stored strip) {
    const Bytes header = in_each_piece(read<Piece>(strip.data));
    const auto source = [](int i) {
      const int lane = i / 4;
      return lane % 4 + (lane % 8 >= 4 && i % 4 == 0 ? 12 : 4 + lane / 8 * 4);
    };
    const Words both = Words(shuffle(header, vector_of<Bytes>(source)));
    const Words low = both >> vector_of<Words>([](int lane) { return lane >= 12 ? 4 : 0; });
    const Words top = both >> vector_of<Words>([](int lane) { return lane % 8 >= 4 ? 10 : 8; });
    const Bytes halves =
        shuffle(header, vector_of<Bytes>([](int i) { return i / 16 * 2 + i % 2; }));
    return __builtin_convertvector(Ints((low & 15) | (top & 0x30)), Floats) *
           widen(Half{}, &halves);
  }
  static ALWAYS_INLINE Eight scales(Stored strip) { return _mm512_castps512_ps256(unpack(strip)); }
  static ALWAYS_INLINE Eight offsets(Stored strip) {
    return -_mm512_extractf32x8_ps(unpack(strip), 1);
  }
#else
  static ALWAYS_INLINE Eight unpack(Stored strip, int which) {
    const uint32_t first = read<uint32_t>(strip.data + 4 + 4 * which);
    const uint32_t nibbles = read<uint32_t>(strip.data + 12) >> 4 * which;
    const uint32_t second = (nibbles & 0x0F0F0F0F) | (first >> 2 & 0x30303030);
    return eight_bytes((first & 0x3F3F3F3F) | uint64_t{second} << 32);
  }
  static ALWAYS_INLINE Eight scales(Stored strip) { return unpack(strip, 0) * half_at(strip.data); }
  static ALWAYS_INLINE Eight offsets(Stored strip) {
    return unpack(strip, 1) * -half_at(strip.data + 2);
  }
#endif
};

struct Q4_K : SixBitScales<144, 15> {
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    return part_of([&](int group) { return four_bit_codes(strip.data + 16, part, group); });
  }
};

struct Q5_K : SixBitScales<176, 31> {
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    return part_of([&](int group) {
      return four_bit_codes(strip.data + 48, part, group) |
             top_bits(strip.data + 16, part, group, 4);
    });
  }
};

// 128 bytes of nibbles, 64 of top bits, 16 signed scales, the scale.
struct Q6_K : OneBlock<210, 16, 0, 63, 32> {
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    return part_of([&](int group) {
      const Bytes both =
          pieces(strip.data + 16 * group, part, [](int band) { return band / 2 * 64; });
      const Bytes low = shift_bands_down(both, part, [](int band) { return band % 2 * 4; });
      return field(low, 0, 4) | two_bit_codes(strip.data + 128, part, group, 4);
    });
  }
  static ALWAYS_INLINE Sixteen scales(Stored strip) {
    return sixteen_bytes(read<Piece>(strip.data + 192)) * half_at(strip.data + 208);
  }
};

// The scale, 2 + 4 bytes of six-bit scales, 128 of nibbles.
struct IQ4_XS : OneBlock<136, 32, -127, 113> {
  static ALWAYS_INLINE Part codes(Stored strip, int part) {
    const Pair<Bytes> runs = piece_pairs(strip.data + 8, part);
    const auto nibbles = [&](int group) {
      return field(group < 2 ? runs.low : runs.high, group % 2 * 4, 4);
    };
    return look_up(NONLINEAR_VALUES, BIAS, part_of(nibbles));
  }
  static ALWAYS_INLINE Eight scales(Stored strip) {
    const uint64_t high = spread<2>(read<uint16_t>(strip.data + 2));
    const uint64_t low = spread<4>(read<uint32_t>(strip.data + 4));
    return (eight_bytes(low | high << 4) - 32.f) * half_at(strip.data);
  }
};

}  // namespace
}  // namespace headrace
