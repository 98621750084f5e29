// Matrix kernels for every integer encoding E (see encodings/strip.h), on inputs rounded to 8 bits.
#pragma once

#include "encodings/strip.h"
#include "panel.h"

namespace headrace {
namespace {

constexpr int INTEGER_PANEL_TOKENS = 3;  // from here on, unpacking a panel pays
constexpr int PANEL_STRIPS = 16384 / (PANEL_ROWS * STRIP_WEIGHTS);
constexpr int STRIP_STEPS = STRIP_WEIGHTS / 4;

template <class E>
concept HasOffsets = requires { &E::offsets; };

// E as this instruction set multiplies it: weight = scale * code + offset.
template <class E>
struct Affine {
  static constexpr int BIAS = code_bias(E::LOWEST, E::HIGHEST);
  static constexpr int CLASS = code_class(E::LOWEST + BIAS, E::HIGHEST + BIAS);
  static constexpr int PARTS = STRIP_WEIGHTS / E::GROUP / 8;
  static constexpr bool OFFSETS = HasOffsets<E> || E::ZERO + BIAS != 0;

  static ALWAYS_INLINE Bytes codes(Stored strip, int run) {
    return E::codes(strip, run) + uint8_t{BIAS};
  }
  static ALWAYS_INLINE Eight offsets(Stored strip, int part, Eight scales) {
    constexpr float SHIFT = -(E::ZERO + BIAS);
    if constexpr (!HasOffsets<E>) return scales * SHIFT;
    else if constexpr (SHIFT == 0) return E::offsets(strip, part);
    else return E::offsets(strip, part) + scales * SHIFT;
  }
};

template <int GROUP>
ALWAYS_INLINE const float* input_scales(const Strip& strip) {
  return GROUP == 32 ? strip.scales32 : strip.scales16;
}

template <int GROUP>
ALWAYS_INLINE const float* input_sums(const Strip& strip) {
  return GROUP == 32 ? strip.sums32 : strip.sums16;
}

// Finds the strips of a matrix. A row's last, partial strip is copied and padded with zeros, and
// lasts until the stream's next such copy.
template <class E>
class StripReader {
 public:
  explicit StripReader(const Matrix& matrix)
      : matrix_(matrix),
        whole_strips_(matrix.columns / STRIP_WEIGHTS),
        scale_row_bytes_(size_t(matrix.columns) * E::SCALE_BYTES / STRIP_WEIGHTS) {}

  ALWAYS_INLINE Stored at(int row, int strip, int stream = 0) {
    const uint8_t* data = row_data(matrix_, row) + strip * E::BYTES;
    const int skipped = strip * E::SCALE_BYTES;
    const uint8_t* scales = nullptr;
    if (E::SCALE_BYTES) scales = matrix_.scales + row * scale_row_bytes_ + skipped;
    if (strip < whole_strips_) [[likely]]
      return {data, scales, matrix_.grid, &matrix_, row, strip * STRIP_WEIGHTS};
    uint8_t* padded = padded_[stream];
    pad(padded, data, scales, strip);
    return {padded, padded + E::BYTES, matrix_.grid, &matrix_, row, strip * STRIP_WEIGHTS};
  }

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
  uint8_t padded_[STREAMS][E::BYTES + E::SCALE_BYTES] = {};
};

constexpr int strips_in(int columns) { return (columns + STRIP_WEIGHTS - 1) / STRIP_WEIGHTS; }

// A strip's scales take long to arrive, so all rows' come first, and the rows' products interleave.
template <class E>
ALWAYS_INLINE void add_strip_products(const Stored (&rows)[STREAMS], const Strip& input,
                                      Eight (&sums)[STREAMS]) {
  using A = Affine<E>;
  alignas(32) float scales[STREAMS][8 * A::PARTS];
  UNROLLED for (int part = 0; part < A::PARTS; ++part) {
    const Eight input_scale = read<Eight>(input_scales<E::GROUP>(input) + 8 * part);
    const Eight input_sum = read<Eight>(input_sums<E::GROUP>(input) + 8 * part);
    UNROLLED for (int r = 0; r < STREAMS; ++r) {
      const Eight own = E::scales(rows[r], part);
      write(scales[r] + 8 * part, own * input_scale);
      if constexpr (A::OFFSETS) sums[r] = sums[r] + A::offsets(rows[r], part, own) * input_sum;
    }
  }
  // Broadcasts from memory are loads; from a register they would compete with the products.
  asm("" : "+m"(scales));
  UNROLLED for (int run = 0; run < STRIP_RUNS; ++run) {
    const Bytes inputs = read<Bytes>(input.codes + RUN_WEIGHTS * run);
    UNROLLED for (int r = 0; r < STREAMS; ++r) {
      const Eight dots = dot_fours<A::CLASS>(A::codes(rows[r], run), inputs);
      if constexpr (E::GROUP == 32) sums[r] = sums[r] + dots * scales[r][run];
      else sums[r] = sums[r] + dots * four_of_each(scales[r] + 2 * run);
    }
  }
}

template <class E>
void multiply_integer_rows(const Product& product, int first_output, int end_output) {
  StripReader<E> reader(product.matrix);
  const int strips = strips_in(product.matrix.columns);
  for_streams(product, first_output, end_output,
              [&](const int (&outputs)[STREAMS], const Row& row, float (&results)[STREAMS]) {
                Eight sums[STREAMS] = {};
                for (int strip = 0; strip < strips; ++strip) {
                  Stored stored[STREAMS];
                  UNROLLED for (int r = 0; r < STREAMS; ++r) {
                    stored[r] = reader.at(outputs[r], strip, r);
                    prefetch(stored[r].data, PREFETCH_BYTES, E::BYTES);
                  }
                  add_strip_products<E>(stored, row.strips[strip], sums);
                }
                UNROLLED for (int r = 0; r < STREAMS; ++r) results[r] = sum_of_eight(sums[r]);
              });
}

struct alignas(64) UnpackedStrip {
  int8_t codes[STRIP_WEIGHTS];
  float scales[16];
  float offsets[16];
};

template <class E>
ALWAYS_INLINE void unpack_strip(Stored stored, UnpackedStrip& out) {
  using A = Affine<E>;
  UNROLLED for (int part = 0; part < A::PARTS; ++part) {
    const Eight scales = E::scales(stored, part);
    write(out.scales + 8 * part, scales);
    if constexpr (A::OFFSETS) write(out.offsets + 8 * part, A::offsets(stored, part, scales));
  }
  UNROLLED for (int run = 0; run < STRIP_RUNS; ++run) {
    write(out.codes + RUN_WEIGHTS * run, A::codes(stored, run));
  }
}

// One strip of a panel. Each lane of a step holds four consecutive codes of one row.
template <int GROUP>
struct PanelStrip {
  Ints codes[STRIP_STEPS][PANEL_VECTORS];
  Floats scales[STRIP_WEIGHTS / GROUP][PANEL_VECTORS];
  Floats offsets[STRIP_WEIGHTS / GROUP][PANEL_VECTORS];
};

template <int GROUP, bool OFFSETS>
__attribute__((noinline)) void transpose_strips(const UnpackedStrip* rows, PanelStrip<GROUP>& out) {
  constexpr size_t FROM = sizeof(UnpackedStrip), TO = sizeof out.codes[0];
  constexpr int GROUPS = STRIP_WEIGHTS / GROUP;
  transpose(rows->codes, FROM, PANEL_ROWS, STRIP_STEPS, out.codes, TO);
  transpose(rows->scales, FROM, PANEL_ROWS, GROUPS, out.scales, TO);
  if (OFFSETS) transpose(rows->offsets, FROM, PANEL_ROWS, GROUPS, out.offsets, TO);
}

template <int CLASS, int GROUP, bool OFFSETS, int TOKENS>
ALWAYS_INLINE void add_group_product(const PanelStrip<GROUP>& weights, int group,
                                     const Strip* const (&inputs)[TOKENS],
                                     Floats (&sums)[TOKENS][PANEL_VECTORS]) {
  constexpr int STEPS = GROUP / 4;
  DotSums<CLASS> dots[TOKENS][PANEL_VECTORS];
  UNROLLED for (int step = 0; step < STEPS; ++step) {
    const Ints* codes = weights.codes[group * STEPS + step];
    UNROLLED for (int t = 0; t < TOKENS; ++t) {
      const Ints four = read<int32_t>(inputs[t]->codes + group * GROUP + 4 * step) + Ints{};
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
void multiply_integers(const Product& product, int first_output, int end_output) {
  using A = Affine<E>;
  if (product.count < INTEGER_PANEL_TOKENS) {
    return multiply_integer_rows<E>(product, first_output, end_output);
  }
  const Matrix& matrix = product.matrix;
  StripReader<E> reader(matrix);
  UnpackedStrip rows[PANEL_ROWS];
  PanelStrip<E::GROUP> panel[PANEL_STRIPS];
  for_panels(matrix, first_output, end_output, PANEL_STRIPS * STRIP_WEIGHTS, [&](PanelPlace place) {
    for (int strip = 0; strip < strips_in(place.columns); ++strip) {
      for (int row = 0; row < PANEL_ROWS; ++row) {
        const Stored stored = reader.at(place.first_output + lesser(row, place.outputs - 1),
                                        strips_in(place.first_column) + strip);
        prefetch(stored.data, PANEL_ROWS * matrix.row_bytes, E::BYTES);
        unpack_strip<E>(stored, rows[row]);
      }
      transpose_strips<E::GROUP, A::OFFSETS>(rows, panel[strip]);
    }
    multiply_integer_panel<A::CLASS, E::GROUP, A::OFFSETS>(product, place, panel);
  });
}

template <class E>
void expand_integers(const Matrix& matrix, int row, float* weights) {
  StripReader<E> reader(matrix);
  for (int first = 0; first < matrix.columns; first += STRIP_WEIGHTS) {
    const Stored stored = reader.at(row, first / STRIP_WEIGHTS);
    UnpackedStrip strip = {};
    for (int run = 0; run < STRIP_RUNS; ++run) {
      write(strip.codes + RUN_WEIGHTS * run, E::codes(stored, run));
    }
    for (int part = 0; part < Affine<E>::PARTS; ++part) {
      write(strip.scales + 8 * part, E::scales(stored, part));
      if constexpr (HasOffsets<E>) write(strip.offsets + 8 * part, E::offsets(stored, part));
    }
    for (int i = 0; i < lesser(STRIP_WEIGHTS, matrix.columns - first); i += LANES) {
      const Floats steps = load(strip.codes + i) - float{E::ZERO};
      const Floats values = steps * strip.scales[i / E::GROUP] + strip.offsets[i / E::GROUP];
      store(weights + first + i, values * matrix.factor);
    }
  }
}

template <class E>
constexpr QuantKernels INTEGER_KERNELS = {multiply_integers<E>, expand_integers<E>, true};

void round_inputs(const float* values, int strips, Strip* rounded) {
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
      const Bytes codes = round_to_bytes(values, largest > 1e-30f ? 127 / largest : 0);
      write(strip->codes + RUN_WEIGHTS * run, codes);
      float fours[8];
      write(fours, dot_fours<ONES_CLASS>(Bytes{} + uint8_t{1}, codes));
      const float low = (fours[0] + fours[1]) + (fours[2] + fours[3]);
      const float high = (fours[4] + fours[5]) + (fours[6] + fours[7]);
      strip->scales32[run] = strip->scales16[2 * run] = strip->scales16[2 * run + 1] = scale;
      strip->sums32[run] = (low + high) * scale;
      strip->sums16[2 * run] = low * scale;
      strip->sums16[2 * run + 1] = high * scale;
    }
  }
}

}  // namespace
}  // namespace headrace
