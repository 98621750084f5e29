// Matrix kernels for every integer encoding E (see encodings/strip.h), on inputs rounded to 8 bits.
#pragma once

#include "encodings/strip.h"
#include "panel.h"

namespace headrace {
namespace {

constexpr int PANEL_STRIPS = 16384 / (PANEL_ROWS * STRIP_WEIGHTS);
constexpr int STRIP_STEPS = STRIP_WEIGHTS / 4;

template <class E>
concept HasOffsets = requires { &E::offsets; };

// With its codes as they are multiplied: weight = scale * code + offset.
template <class E>
constexpr bool SHIFTED = HasOffsets<E> || E::ZERO + E::BIAS != 0;

template <class E>
ALWAYS_INLINE PerGroup<E::GROUP> shifts_of(Stored strip, PerGroup<E::GROUP> scales) {
  constexpr float SHIFT = -(E::ZERO + E::BIAS);
  if constexpr (!HasOffsets<E>) return scales * SHIFT;
  else if constexpr (SHIFT == 0) return E::offsets(strip);
  else return E::offsets(strip) + scales * SHIFT;
}

template <int GROUP>
ALWAYS_INLINE const float* input_scales(const Strip& strip) {
  return GROUP == 32 ? strip.scales32 : strip.scales16;
}

template <int GROUP>
ALWAYS_INLINE const float* input_sums(const Strip& strip) {
  return GROUP == 32 ? strip.sums32 : strip.sums16;
}

// Finds the strips of a matrix. A row's last, partial strip is copied and padded with zeros, and
// lasts until the next such copy.
template <class E>
class StripReader {
 public:
  explicit StripReader(const Matrix& matrix)
      : matrix_(matrix),
        whole_strips_(matrix.columns / STRIP_WEIGHTS),
        scale_row_bytes_(size_t(matrix.columns) * E::SCALE_BYTES / STRIP_WEIGHTS) {}

  ALWAYS_INLINE Stored start_of(int row) const {
    const uint8_t* scales = E::SCALE_BYTES ? matrix_.scales + row * scale_row_bytes_ : nullptr;
    return {row_data(matrix_, row), scales, matrix_.codebook, &matrix_, row, 0};
  }

  ALWAYS_INLINE Stored at(Stored stored, int strip) {
    stored.data += strip * E::BYTES;
    stored.scales += strip * E::SCALE_BYTES;
    stored.column = strip * STRIP_WEIGHTS;
    if (E::MAY_BE_PARTIAL && strip >= whole_strips_) [[unlikely]] {
      pad(padded_, stored.data, stored.scales, strip);
      stored.data = padded_;
      stored.scales = padded_ + E::BYTES;
    }
    return stored;
  }

  ALWAYS_INLINE Stored at(int row, int strip) { return at(start_of(row), strip); }

 private:
  __attribute__((noinline, cold)) void pad(uint8_t* padded, const uint8_t* data,
                                           const uint8_t* scales, int strip) const {
    std::memcpy(padded, data, matrix_.row_bytes - strip * E::BYTES);
    if constexpr (E::SCALE_BYTES > 0) {
      std::memcpy(padded + E::BYTES, scales, scale_row_bytes_ - strip * E::SCALE_BYTES);
    }
  }

  const Matrix matrix_;
  const int whole_strips_;
  const size_t scale_row_bytes_;
  uint8_t padded_[E::BYTES + E::SCALE_BYTES] = {};
};

constexpr int strips_in(int columns) { return (columns + STRIP_WEIGHTS - 1) / STRIP_WEIGHTS; }

template <class E>
struct StripIndices {
  Shorts vectors[greater(1, E::INDICES / (2 * LANES))];

  ALWAYS_INLINE void find(Stored strip) {
    if constexpr (E::INDICES > 0) {
      UNROLLED for (int i = 0; i < E::INDICES / (2 * LANES); ++i) vectors[i] = E::indices(strip, i);
      asm("" : "+m"(vectors));  // loads cost less than taking each index out of a register
    }
  }
  ALWAYS_INLINE Stored joined_to(Stored strip) const {
    strip.indices = reinterpret_cast<const uint16_t*>(vectors);
    return strip;
  }
};

// A row's strip, unpacked. In registers it serves a few tokens, and in memory it awaits a panel.
template <class E>
struct alignas(64) UnpackedStrip {
  using PerGroup = headrace::PerGroup<E::GROUP>;

  Part codes[PARTS];
  PerGroup scales;
  PerGroup offsets;

  ALWAYS_INLINE void unpack(Stored stored) {
    const PerGroup own = E::scales(stored);
    if constexpr (SHIFTED<E>) offsets = shifts_of<E>(stored, own);
    scales = own;
    UNROLLED for (int part = 0; part < PARTS; ++part) codes[part] = E::codes(stored, part);
  }

  ALWAYS_INLINE PerGroup add_products(PerGroup sums, const Strip& input) const {
    const PerGroup dots = [&] {
      if constexpr (E::GROUP == 32) return run_dots<E::CLASS>(codes, input.codes);
      else return group_dots<E::CLASS>(codes, input.codes);
    }();
    const PerGroup given = read<PerGroup>(input_scales<E::GROUP>(input));
    const PerGroup given_sums = read<PerGroup>(input_sums<E::GROUP>(input));
    if constexpr (HasOffsets<E>) {
      return sums + offsets * given_sums + dots * (scales * given);
    } else if constexpr (SHIFTED<E>) {
      // Several rows share what a shift alone takes away.
      return sums + (dots * given - given_sums * float{E::ZERO + E::BIAS}) * scales;
    } else {
      return sums + dots * (scales * given);
    }
  }
};

template <class E>
ALWAYS_INLINE auto unpack_for_rows(Stored stored) {
  auto weights = [] {
    if constexpr (requires { typename E::Unpacked; }) return typename E::Unpacked{};
    else return UnpackedStrip<E>{};
  }();
  weights.unpack(stored);
  return weights;
}

// The processor prefetches for each load instruction, so each stream needs a copy of the code.
template <class E, int COUNT, int MOST_TOKENS>
FLATTENED void multiply_integer_rows(const Product& product, int first_output, int end_output) {
  constexpr int BATCH = 8;  // of strips whose indices are found together
  const Streams<COUNT> streams(product.matrix, first_output, end_output);
  StripReader<E> reader(product.matrix);
  const int strips = strips_in(product.matrix.columns),
            tokens = MOST_TOKENS > 1 ? product.count : 1;
  const Strip* inputs[MOST_TOKENS];
  for (int t = 0; t < tokens; ++t) inputs[t] = product.rows[t].strips;
  StripIndices<E> indices[BATCH][COUNT];
  PerGroup<E::GROUP> sums[COUNT][MOST_TOKENS] = {};
  for (int step = 0; step < streams.length; ++step) {
    Stored rows[COUNT];
    UNROLLED for (int r = 0; r < COUNT; ++r) rows[r] = reader.start_of(streams.row(r, step));
    for (int strip = 0; strip < strips; ++strip) {
      for (int i = 0; E::INDICES && strip % BATCH == 0 && i < lesser(BATCH, strips - strip); ++i) {
        UNROLLED for (int r = 0; r < COUNT; ++r) indices[i][r].find(reader.at(rows[r], strip + i));
      }
      UNROLLED for (int r = 0; r < COUNT; ++r) {
        const Stored stored = reader.at(rows[r], strip);
        prefetch(stored.data, streams.AHEAD_BYTES, E::BYTES);
        const auto weights = unpack_for_rows<E>(indices[strip % BATCH][r].joined_to(stored));
        for (int t = 0; t < tokens; ++t)
          sums[r][t] = weights.add_products(sums[r][t], inputs[t][strip]);
      }
    }
    UNROLLED for (int r = 0; r < COUNT; ++r) {
      for (int t = 0; t < tokens; ++t) {
        if (streams.has(r, step)) deliver(product, t, rows[r].row, sum_of(sums[r][t]));
        sums[r][t] = PerGroup<E::GROUP>{};
      }
    }
  }
}

// One strip of a panel. Each lane of a step holds four consecutive codes of one row.
template <int GROUP>
struct PanelStrip {
  Ints codes[STRIP_STEPS][PANEL_VECTORS];
  Floats scales[STRIP_WEIGHTS / GROUP][PANEL_VECTORS];
  Floats offsets[STRIP_WEIGHTS / GROUP][PANEL_VECTORS];
};

// A panel's strip is its rows' unpacked strips, transposed.
__attribute__((noinline)) void transpose_strips(const void* rows, size_t row_bytes, int words,
                                                void* panel) {
  transpose(rows, row_bytes, PANEL_ROWS, words, panel, PANEL_VECTORS * sizeof(Ints));
}

template <int CLASS, int GROUP, bool OFFSETS, int TOKENS>
ALWAYS_INLINE void add_group_product(const PanelStrip<GROUP>& weights, int group,
                                     const Strip* const (&inputs)[TOKENS],
                                     Floats (&sums)[TOKENS][PANEL_VECTORS]) {
  constexpr int STEPS = GROUP / 4;
  DotSums<CLASS> dots[TOKENS][PANEL_VECTORS];
  const size_t first = place_of(group * GROUP);
  UNROLLED for (int step = 0; step < STEPS; ++step) {
    const size_t place = first + place_of(4 * step);
    const Ints* codes = weights.codes[first / 4 + place_of(4 * step) / 4];
    UNROLLED for (int t = 0; t < TOKENS; ++t) {
      const Ints four = read<int32_t>(inputs[t]->codes + place) + Ints{};
      UNROLLED for (int v = 0; v < PANEL_VECTORS; ++v) dots[t][v].add(step, codes[v], four);
    }
  }
  UNROLLED for (int t = 0; t < TOKENS; ++t) {
    const float scale = input_scales<GROUP>(*inputs[t])[group];
    const float input_sum = input_sums<GROUP>(*inputs[t])[group];
    UNROLLED for (int v = 0; v < PANEL_VECTORS; ++v) {
      if (OFFSETS) sums[t][v] += weights.offsets[group][v] * input_sum;
      sums[t][v] += dots[t][v].total(STEPS) * (weights.scales[group][v] * scale);
    }
  }
}

template <int CLASS, int GROUP, bool OFFSETS>
__attribute__((noinline)) void multiply_integer_panel(const Product& product, PanelPlace place,
                                                      const PanelStrip<GROUP>* panel) {
  for_row_tiles<TILE_TOKENS>(product.count, [&]<int TOKENS>(int first_token) {
    Floats sums[TOKENS][PANEL_VECTORS] = {};
    for (int strip = 0; strip < strips_in(place.columns); ++strip) {
      const Strip* inputs[TOKENS];
      UNROLLED for (int t = 0; t < TOKENS; ++t) {
        inputs[t] = product.rows[first_token + t].strips + strips_in(place.first_column) + strip;
      }
      const int groups = lesser(STRIP_WEIGHTS, place.columns - strip * STRIP_WEIGHTS) / GROUP;
      for (int group = 0; group < groups; ++group) {
        add_group_product<CLASS, GROUP, OFFSETS>(panel[strip], group, inputs, sums);
      }
    }
    deliver(product, first_token, place, sums);
  });
}

template <class E>
FLATTENED void multiply_integer_panels(const Product& product, int first_output, int end_output) {
  const Matrix& matrix = product.matrix;
  StripReader<E> reader(matrix);
  constexpr int WORDS = STRIP_STEPS + STRIP_WEIGHTS / E::GROUP * (1 + SHIFTED<E>);
  UnpackedStrip<E> rows[PANEL_ROWS];
  StripIndices<E> indices[PANEL_ROWS];
  PanelStrip<E::GROUP> panel[PANEL_STRIPS];
  for_panels(matrix, first_output, end_output, PANEL_STRIPS * STRIP_WEIGHTS, [&](PanelPlace place) {
    for (int strip = 0; strip < strips_in(place.columns); ++strip) {
      const auto at = [&](int row) {
        return reader.at(place.first_output + lesser(row, place.outputs - 1),
                         strips_in(place.first_column) + strip);
      };
      for (int row = 0; E::INDICES && row < PANEL_ROWS; ++row) indices[row].find(at(row));
      for (int row = 0; row < PANEL_ROWS; ++row) {
        const Stored stored = indices[row].joined_to(at(row));
        prefetch(stored.data, PANEL_ROWS * matrix.row_bytes, E::BYTES);
        rows[row].unpack(stored);
      }
      transpose_strips(rows, sizeof rows[0], WORDS, &panel[strip]);
    }
    multiply_integer_panel<E::CLASS, E::GROUP, SHIFTED<E>>(product, place, panel);
  });
}

template <class E>
void multiply_integers(const Product& product, int first_output, int end_output) {
  // For more tokens than these, making a panel pays.
  constexpr int FEW = E::GROUP == 32 ? 6 : LANES == 16 ? 5 : LANES == 8 ? 3 : 2;
  // AVX2 lacks the registers for more, with grids and with sums that take two.
  constexpr int COUNT = LANES == 8 && (E::INDICES || E::GROUP == 16) ? 2 : STREAMS;
  const auto multiply = product.count == 1     ? multiply_integer_rows<E, COUNT, 1>
                        : product.count <= FEW ? multiply_integer_rows<E, 1, FEW>
                                               : multiply_integer_panels<E>;
  multiply(product, first_output, end_output);
}

template <class E>
FLATTENED void expand_integers(const Matrix& matrix, int row, float* weights) {
  StripReader<E> reader(matrix);
  for (int first = 0; first < matrix.columns; first += STRIP_WEIGHTS) {
    Stored stored = reader.at(row, first / STRIP_WEIGHTS);
    StripIndices<E> indices;
    indices.find(stored);
    stored = indices.joined_to(stored);
    alignas(64) int8_t codes[STRIP_WEIGHTS];
    float scales[16], offsets[16] = {};
    UNROLLED for (int part = 0; part < PARTS; ++part) {
      const Part biased = E::codes(stored, part);
      write(codes + part * sizeof(Part),
            part_of([&](int i) { return biased.groups[i] - E::BIAS; }));
    }
    write(scales, E::scales(stored));
    if constexpr (HasOffsets<E>) write(offsets, E::offsets(stored));
    for (int i = 0; i < lesser(STRIP_WEIGHTS, matrix.columns - first); i += LANES) {
      const Floats steps = load(codes + place_of(i)) - float{E::ZERO};
      const Floats values = steps * scales[i / E::GROUP] + offsets[i / E::GROUP];
      store(weights + first + i, values * matrix.factor);
    }
  }
}

template <class E>
constexpr QuantKernels INTEGER_KERNELS = {multiply_integers<E>, expand_integers<E>, true};

FLATTENED void round_inputs(const float* values, int strips, Strip* rounded) {
  constexpr int ONES_CLASS = code_class(0, 1);
  for (Strip* strip = rounded; strip < rounded + strips; ++strip) {
    for (int run = 0; run < STRIP_RUNS; ++run, values += RUN_WEIGHTS) {
      // Compared as integers, NaN is the largest magnitude, so it reaches the result.
      Ints magnitudes{};
      UNROLLED for (int i = 0; i < RUN_WEIGHTS; i += LANES) {
        magnitudes = greater(magnitudes, read<Ints>(values + i) & 0x7FFFFFFF);
      }
      const int32_t largest_bits = fold(magnitudes, greater);
      const float largest = read<float>(&largest_bits), scale = largest * (1.f / 127);
      const auto [early, late] = round_to_bytes(values, largest > 1e-30f ? 127 / largest : 0);
      write(strip->codes + place_of(RUN_WEIGHTS * run), early);
      write(strip->codes + place_of(RUN_WEIGHTS * run + 16), late);
      strip->scales32[run] = scale;
    }
  }
  // Wide loads of what was just written in pieces would stall, so the sums have a loop of their
  // own.
  Part ones[PARTS];
  for (Part& part : ones) part = part_of([](int) { return Bytes{} + 1; });
  for (Strip* strip = rounded; strip < rounded + strips; ++strip) {
    const Eight scales = read<Eight>(strip->scales32);
    write(strip->scales16, each_twice(scales));
    write(strip->sums32, run_dots<ONES_CLASS>(ones, strip->codes) * scales);
    write(strip->sums16, group_dots<ONES_CLASS>(ones, strip->codes) * each_twice(scales));
  }
}

void rounding_errors(const Row& row, int count, float* errors) {
  for (int i = 0; i < count; i += LANES) {
    const Strip& strip = row.strips[i / STRIP_WEIGHTS];
    const int at = i % STRIP_WEIGHTS;
    const Floats rounded = load(strip.codes + place_of(at)) * strip.scales32[at / RUN_WEIGHTS];
    store(errors + i, load(row.floats + i) - rounded);
  }
}

}  // namespace
}  // namespace headrace
