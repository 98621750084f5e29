// Integers whose scales and packed zero points are stored apart, one for each group of a row's
// weights. They are read in the file's own layout; checkpoint/quant_types.py describes each.
//
// A layout copies a panel of eight rows to shared memory, and gives a group's codes as bytes: from
// there, or with `read` from where they lie.
#pragma once
#include "tile.cuh"

// Eight nibbles, lowest first, as two words of bytes.
DEVICE void unpack_nibbles(u32 word, u32& first, u32& second) {
  const u32 even = word & each_byte(15), odd = word >> 4 & each_byte(15);
  first = __byte_perm(even, odd, 0x5140), second = __byte_perm(even, odd, 0x7362);
}

template <int BITS>
DEVICE Words<8> unpack_words(const Words<BITS>& packed) {
  if constexpr (BITS == 8) {
    return packed;
  } else {
    Words<8> bytes;
#pragma unroll
    for (int i = 0; i < 4; ++i) unpack_nibbles(packed[i], bytes[2 * i], bytes[2 * i + 1]);
    return bytes;
  }
}

// SIGN turns signed codes into unsigned ones.
template <int BITS_, u32 SIGN = 0>
struct PackedRows {
  static constexpr int BITS = BITS_;
  static constexpr bool TRANSPOSED = false;
  static DEVICE int field(int row) { return row % (32 / BITS); }

  template <int ROWS, int COLUMNS, int RUN>
  struct Reader : Stream<PANEL * BITS / 8, COLUMNS * BITS / 8, RUN, true> {
    static constexpr int STAGE_BYTES = 8 * Reader::Stream::STRIDE;
    DEVICE void open(const u8* codes, int row) {
      this->row = codes + (i64)row * (COLUMNS * BITS / 8);
    }
    DEVICE Words<8> bytes(const u8* stage, int panel, int group) const {
      return unpack(this->staged(stage, panel) + group * 4 * BITS);
    }
    static DEVICE Words<8> read(const u8* codes, int row, int column) {
      return unpack(codes + ((i64)row * COLUMNS + column) * BITS / 8);
    }
    static DEVICE Words<8> unpack(const u8* from) {
      auto packed = load_words<BITS, 16>(from);
#pragma unroll
      for (int i = 0; i < BITS; ++i) packed[i] ^= each_byte(SIGN);
      return unpack_words<BITS>(packed);
    }
  };
};
using INT4 = PackedRows<4>;
using UINT8 = PackedRows<8>;
using INT8 = PackedRows<8, 0x80>;

// Eight rows' words for the same columns are 32 bytes. The stage has each group's first such line,
// then each group's second, and so on, so that the lanes read different banks.
template <int BITS_>
struct GPTQ {
  static constexpr int BITS = BITS_;
  static constexpr bool TRANSPOSED = true;
  static DEVICE int field(int row) { return row % (32 / BITS); }

  template <int ROWS, int COLUMNS, int RUN>
  struct Reader {
    static constexpr int LINES = PANEL * BITS / 32;
    static constexpr int STAGE_BYTES = 32 * LINES;
    const u8* first;

    DEVICE void open(const u8* codes, int row) { first = codes + row / 8 * 32 + lane() % 2 * 16; }
    DEVICE void request(u8* stage, int panel) const {
#pragma unroll
      for (int i = 0; i < LINES; i += 16) {
        const int own = i + lane() / 2, line = panel * LINES + own;
        if (COLUMNS % PANEL == 0 || line < COLUMNS * BITS / 32)
          copy_async(stage + (own % BITS * 8 + own / BITS) * 32 + lane() % 2 * 16,
                     first + (i64)line * (4 * ROWS));
      }
    }
    DEVICE Words<8> bytes(const u8* stage, int panel, int group) const {
      Words<BITS> packed;
#pragma unroll
      for (int i = 0; i < BITS; ++i)
        packed[i] = reinterpret_cast<const u32*>(stage)[(8 * i + group) * 8 + lane() / 4];
      return unpack_words<BITS>(packed);
    }
    static DEVICE Words<8> read(const u8* codes, int row, int column) {
      Words<BITS> packed;
#pragma unroll
      for (int i = 0; i < BITS; ++i)
        packed[i] = reinterpret_cast<const u32*>(codes)[(i64)(column * BITS / 32 + i) * ROWS + row];
      return unpack_words<BITS>(packed);
    }
  };
};
using GPTQ4 = GPTQ<4>;
using GPTQ8 = GPTQ<8>;

// Eight rows' codes for one column are a word, so each copy is of four bytes. The stage has them
// in order, with a gap after each group to keep the groups in different banks.
struct AWQ4 {
  static constexpr int BITS = 4;
  static constexpr bool TRANSPOSED = true;
  static DEVICE int field(int row) { return row % 8 / 2 + row % 2 * 4; }

  template <int ROWS, int COLUMNS, int RUN>
  struct Reader {
    static constexpr int GROUP_BYTES = 4 * GROUP + 16;
    static constexpr int STAGE_BYTES = PANEL / GROUP * GROUP_BYTES;
    const u8* first;

    DEVICE void open(const u8* codes, int row) {
      first = codes + row / 8 * 4 + lane() * (ROWS / 2);
    }
    DEVICE void request(u8* stage, int panel) const {
#pragma unroll
      for (int group = 0; group < PANEL / GROUP; ++group) {
        const int column = panel * PANEL + group * GROUP;
        if (COLUMNS % PANEL == 0 || column < COLUMNS)
          copy_word_async(stage + group * GROUP_BYTES + 4 * lane(),
                          first + (i64)column * (ROWS / 2));
      }
    }
    DEVICE Words<8> bytes(const u8* stage, int panel, int group) const {
      const int own = field(lane() / 4);
      const u32 of_both = 0x40 + own / 2 * 0x11;
      Words<8> bytes;
#pragma unroll
      for (int q = 0; q < 8; ++q) {
        const auto words = load_words<4, 16>(stage + group * GROUP_BYTES + 16 * q);
        const u32 early = __byte_perm(words[0], words[1], of_both),
                  late = __byte_perm(words[2], words[3], of_both);
        bytes[q] = __byte_perm(early, late, 0x5410) >> own % 2 * 4 & each_byte(15);
      }
      return bytes;
    }
    static DEVICE Words<8> read(const u8* codes, int row, int column) {
      const u32* words = reinterpret_cast<const u32*>(codes) + (i64)column * (ROWS / 8) + row / 8;
      Words<8> bytes{};
#pragma unroll
      for (int i = 0; i < GROUP; ++i)
        bytes[i / 4] |= (words[i * (ROWS / 8)] >> 4 * field(row) & 15) << i % 4 * 8;
      return bytes;
    }
  };
};

enum ZeroPoints { NO_ZEROS, ZEROS, ZEROS_LESS_ONE };

// ROWS matters only to a transposed layout.
template <class Layout, class Scale, int GROUP_COLUMNS, ZeroPoints POINTS, int ROWS>
struct Grouped {
  static constexpr bool STAGED = true;
  static constexpr float GAIN = 1.0f;
};

// Then the lanes of a warp must take eight rows in a row.
template <class QuantType>
constexpr bool IS_TRANSPOSED = false;
template <class Layout, class Scale, int GROUP_COLUMNS, ZeroPoints POINTS, int ROWS>
constexpr bool IS_TRANSPOSED<Grouped<Layout, Scale, GROUP_COLUMNS, POINTS, ROWS>> =
    Layout::TRANSPOSED;

template <class Layout, class Scale, int GROUP_COLUMNS, ZeroPoints POINTS, int ROWS, int COLUMNS,
          int RUN>
struct RowReader<Grouped<Layout, Scale, GROUP_COLUMNS, POINTS, ROWS>, COLUMNS, RUN> {
  using Codes = typename Layout::template Reader<ROWS, COLUMNS, RUN>;
  static constexpr int STAGE_BYTES = Codes::STAGE_BYTES;
  static constexpr int BITS = Layout::BITS, PER_WORD = 32 / BITS, GROUPS = COLUMNS / GROUP_COLUMNS;
  static constexpr int SCALE_STEP = (Layout::TRANSPOSED ? ROWS : 1) * Scale::BLOCK_BYTES;
  static constexpr int ZERO_STEP = Layout::TRANSPOSED ? ROWS / PER_WORD : 1;
  static constexpr u32 MASK = (1 << BITS) - 1;
  Codes codes;
  const u8* scales;
  const u32* zeros;
  int shift;

  DEVICE void open(const Matrix& matrix, i64 base, int row) {
    constexpr int EACH_ROW = Layout::TRANSPOSED ? 1 : GROUPS;
    codes.open(reinterpret_cast<const u8*>(base + matrix.codes), row);
    scales = reinterpret_cast<const u8*>(base + matrix.scales) +
             (i64)row * EACH_ROW * Scale::BLOCK_BYTES;
    zeros = reinterpret_cast<const u32*>(base + matrix.zeros) + row / PER_WORD * EACH_ROW;
    shift = Layout::field(row) * BITS;
  }

  // Scales and zero points are read where they lie, so they are sent for along with the codes.
  DEVICE void request(u8* stage, int panel) const {
    codes.request(stage, panel);
    const int index = least((panel * PANEL + lane() % 4 * 2 * GROUP) / GROUP_COLUMNS, GROUPS - 1);
    prefetch(scales + index * SCALE_STEP);
    if constexpr (POINTS != NO_ZEROS) prefetch(zeros + index * ZERO_STEP);
  }

  template <bool INTERLEAVED>
  DEVICE void dequantize(const u8* stage, int panel, int group, Dequantized& out) const {
#pragma unroll
    for (int i = 0; i < GROUP / 2; ++i) out[i] = 0;
    const int column = panel * PANEL + group * GROUP;
    if (COLUMNS % PANEL == 0 || column < COLUMNS)
      convert(codes.bytes(stage, panel, group), column, out);
  }

  static DEVICE void dequantize_in_place(const Matrix& matrix, i64 base, int row, int group,
                                         Dequantized& out) {
    RowReader reader;
    reader.open(matrix, base, row);
    const u8* stored = reinterpret_cast<const u8*>(base + matrix.codes);
    reader.convert(Codes::read(stored, row, group * GROUP), group * GROUP, out);
  }

  DEVICE void convert(const Words<8>& bytes, int column, Dequantized& out) const {
    const int index = column / GROUP_COLUMNS;
    const half2 scale = both(Scale::value(scales + index * SCALE_STEP));
    u32 zero = 1 << (BITS - 1);
    if constexpr (POINTS != NO_ZEROS)
      zero = (zeros[index * ZERO_STEP] + (POINTS == ZEROS_LESS_ONE) * (~0u / MASK)) >> shift & MASK;
    // As in `bytes_to_halves`.
    const half2 raised_zero = (0x6400 + zero) * 0x00010001u;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const half2 raised = __byte_perm(bytes[i / 2], each_byte(0x64), i % 2 ? 0x4342 : 0x4140);
      out[i] = multiply2(subtract2(raised, raised_zero), scale);
    }
  }
};
