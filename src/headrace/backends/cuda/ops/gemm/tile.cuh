// A warp's tile of a matrix product: 16 rows of weights, unpacked from their stored encoding
// straight into tensor-core operands.
//
// Lane (g, t) = (lane / 4, lane % 4) owns two rows, a top and a bottom one, and in each step of 128
// columns their group t. The order of columns within a product is free as long as the activations
// follow it, so a lane also feeds the same 32 columns of token g, in four chunks of eight.
#pragma once
#include "activations.cuh"
#include "dequantize_codebook.cuh"
#include "dequantize_float.cuh"
#include "dequantize_integer.cuh"
#include "finders.cuh"
#include "outliers.cuh"

constexpr int STEP = PANEL / 2;

enum Epilogue {
  STORE,   // output = scale * product, float32
  HALVES,  // the same, as in outliers.cuh
  ADD,     // output += scale * product, float32
  GATE,    // output = activation(top product, bottom product), as in outliers.cuh
};

enum Routing {
  DENSE,
  TO_EXPERTS,    // inputs by token, outputs in the order sorted by expert
  FROM_EXPERTS,  // inputs in that order, outputs by assignment
};

struct Matrix {
  i64 codes;  // an address; for experts, an offset into the slot
  i64 scales;
  i64 zeros;
  const float* factors;  // one for each expert; null for none
  const float* bias;     // [expert, row]; null for none
};

struct GemmArgs {
  Matrix top, bottom;  // two matrices for GATE, else the same one
  i64 rows;
  const half* input;
  u8* output;
  i64 output_stride;
  double scale;
  i64 tokens;
  i64 item_tokens;         // that a block takes of a dense product
  const int* assignments;  // token * top_k + choice, sorted by expert; null for a lone token's
  i64 row_blocks;
  i64 first_block, blocks;
  i64 kind;

  DEVICE int assignment(int at) const { return assignments ? __ldcg(assignments + at) : at; }
};

// One row's panels of BYTES bytes, copied to shared memory RUN at a time: singly by the four lanes
// that share the row, or in bulk by one lane. Copies are aligned, so a run may start some way into
// its copy.
//
// A sector of 32 bytes that does not land on one is fetched twice, which halves the rate of
// copying. Rows that are read 16 bytes at a time (WIDE) can afford whole sectors. The others are an
// odd number of chunks apart, or their words would share banks.
template <int BYTES, int ROW_BYTES, int RUN, bool WIDE = false>
struct Stream {
  static constexpr bool WHOLE_CHUNKS = RUN * BYTES % 16 == 0 && ROW_BYTES % 16 == 0;
  static constexpr int UNIT = WIDE && WHOLE_CHUNKS && RUN == 1 ? 32 : 16;
  static constexpr bool ALIGNED = RUN * BYTES % UNIT == 0 && ROW_BYTES % UNIT == 0;
  static DEVICE constexpr int chunks(int panels) {
    return ceil_div(panels * BYTES + (ALIGNED ? 0 : 15), 16);
  }
  static constexpr int CHUNKS = BYTES == 0 ? 0 : chunks(RUN);
  static constexpr int STRIDE = CHUNKS == 0  ? 0
                                : UNIT == 16 ? 16 * (CHUNKS | 1)
                                             : 32 * (ceil_div(CHUNKS, 2) + (CHUNKS % 8 == 0));
  const u8* row;

  // Two rows that are read together lie half the banks apart.
  static DEVICE int place() {
    const int own = lane() / 4;
    return (STRIDE % 64 == 32 ? (own & 4) + own % 2 * 2 + own / 2 % 2 : own) * STRIDE;
  }
  DEVICE int skew(int panel) const {
    const u32 first = UNIT == 32 && ROW_BYTES % 32 == 0 ? 0 : (u32)(u64)row;
    return ALIGNED ? 0 : (first + panel * BYTES) % UNIT;
  }
  DEVICE const u8* staged(const u8* stage, int panel) const {
    return stage + place() + skew(panel - panel % RUN) + panel % RUN * BYTES;
  }
  DEVICE void request_run(u8* stage, int first, int panels, Barrier* barrier) const {
    copy_bulk(stage + place(), row + first * BYTES - skew(first), 16 * chunks(panels), barrier);
  }
  DEVICE void request(u8* stage, int panel) const {
    const int first = lane() % 4;
    const u8* from = row + panel * BYTES - skew(panel) + 16 * first;
    u8* to = stage + place() + 16 * first;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += 4)
      if (chunk + 4 <= CHUNKS || chunk + first < CHUNKS)
        copy_async(to + 16 * chunk, from + 16 * chunk);
  }
};

// Which eight of a step's columns a group's chunk is.
template <bool INTERLEAVED>
DEVICE int piece_of(int group, int chunk) {
  return INTERLEAVED ? 4 * chunk + group : 4 * group + chunk;
}

// Where a piece lies among a step's activations in shared memory. It stays in its 128-byte line,
// or copies would be split up, and eight neighbouring lanes read different banks.
template <bool INTERLEAVED>
DEVICE int input_place(int token, int piece) {
  return token * STEP * 2 +
         16 * (piece ^ (INTERLEAVED ? token % 2 * 4 : token % 2 * 2 + piece / 8));
}

template <class QuantType, int COLUMNS, int RUN>
struct RowReader {
  static constexpr int PANEL_BYTES = PANEL / QuantType::BLOCK_WEIGHTS * QuantType::BLOCK_BYTES;
  static constexpr int ROW_BYTES = COLUMNS / QuantType::BLOCK_WEIGHTS * QuantType::BLOCK_BYTES;
  using Codes = Stream<QuantType::STAGED ? PANEL_BYTES : 0, ROW_BYTES, RUN, QuantType::WIDE>;
  using Scales =
      Stream<QuantType::STAGED_SCALE_BYTES, COLUMNS * QuantType::STAGED_SCALE_BYTES / PANEL, RUN>;
  static constexpr int STAGE_BYTES = 8 * (Codes::STRIDE + Scales::STRIDE);
  Codes codes;
  Scales scales;

  DEVICE void open(const Matrix& matrix, i64 base, int row) {
    codes.row = reinterpret_cast<const u8*>(base + matrix.codes) + (i64)row * ROW_BYTES;
    scales.row =
        reinterpret_cast<const u8*>(base + matrix.scales) + QuantType::scale_offset(row, COLUMNS);
  }

  DEVICE void request(u8* stage, int panel) const {
    codes.request(stage, panel);
    scales.request(stage + 8 * Codes::STRIDE, panel);
    if constexpr (!QuantType::STAGED) {
#pragma unroll
      for (int at = 0; at < PANEL_BYTES; at += 256)
        prefetch(codes.row + panel * PANEL_BYTES + at + lane() % 4 * 64);
    }
  }

  DEVICE void request_run(u8* stage, int first, int panels, Barrier* barrier) const {
    static_assert(QuantType::STAGED && Scales::CHUNKS == 0, "only codes are copied in bulk");
    codes.request_run(stage, first, panels, barrier);
  }

  template <bool INTERLEAVED>
  DEVICE void dequantize(const u8* stage, int panel, int group, Dequantized& out) const {
#pragma unroll
    for (int i = 0; i < GROUP / 2; ++i) out[i] = 0;
    if constexpr (QuantType::STAGED) {
      if (COLUMNS % PANEL && panel * PANEL + group * GROUP >= COLUMNS) return;
      At at{codes.staged(stage, panel), scales.row, panel, group};
      if constexpr (Scales::CHUNKS > 0) at.scales = scales.staged(stage + 8 * Codes::STRIDE, panel);
      QuantType::dequantize(at, out);
    } else {
#pragma unroll
      for (int chunk = 0; chunk < 4; ++chunk) {
        const int column =
            panel * PANEL + group / 4 * STEP + 8 * piece_of<INTERLEAVED>(group % 4, chunk);
        if (COLUMNS % PANEL == 0 || column < COLUMNS)
          QuantType::dequantize_eight(codes.row + column * QuantType::BLOCK_BYTES, out + 4 * chunk);
      }
    }
  }

  // One of a whole row's groups, read where it lies.
  static DEVICE void dequantize_in_place(const Matrix& matrix, i64 base, int row, int group,
                                         Dequantized& out) {
    RowReader reader;
    reader.open(matrix, base, row);
    if constexpr (QuantType::STAGED) {
      const int panel = group / (PANEL / GROUP);
      QuantType::dequantize({reader.codes.row + panel * PANEL_BYTES,
                             reader.scales.row + panel * QuantType::STAGED_SCALE_BYTES, panel,
                             group % (PANEL / GROUP)},
                            out);
    } else {
#pragma unroll
      for (int i = 0; i < GROUP; i += 8)
        QuantType::dequantize_eight(reader.codes.row + (group * GROUP + i) * QuantType::BLOCK_BYTES,
                                    out + i / 2);
    }
  }
};

// What is multiplied, and where the results go. TOP_K matters only when routed to experts.
// AFTER_GATE says that the inputs may hold outliers, as a GATE product's outputs do.
template <class Top_, class Bottom_, int COLUMNS_, Epilogue EPILOGUE, class Activation, bool BIASED,
          bool AFTER_GATE_, Routing ROUTING_, int TOP_K, int RUN = 1>
struct Tile {
  using Top = Top_;
  using Bottom = Bottom_;
  template <int LONGER>
  using InRuns = Tile<Top, Bottom, COLUMNS_, EPILOGUE, Activation, BIASED, AFTER_GATE_, ROUTING_,
                      TOP_K, LONGER>;
  static constexpr bool AFTER_GATE = AFTER_GATE_;
  static constexpr int COLUMNS = COLUMNS_;
  static constexpr Routing ROUTING = ROUTING_;
  static constexpr int PANELS = ceil_div(COLUMNS, PANEL);
  static constexpr int OUTPUTS = EPILOGUE == GATE ? 8 : 16;
  static constexpr int OUTPUT_BYTES = EPILOGUE == GATE || EPILOGUE == HALVES ? 2 : 4;
  // Plain floats are read where they lie, so neighbouring lanes take neighbouring chunks.
  static constexpr bool INTERLEAVED = !Top::STAGED && !Bottom::STAGED;
  static constexpr int TOP_BYTES = RowReader<Top, COLUMNS, RUN>::STAGE_BYTES;
  static constexpr int STAGE_BYTES = TOP_BYTES + RowReader<Bottom, COLUMNS, RUN>::STAGE_BYTES;
  RowReader<Top, COLUMNS, RUN> top;
  RowReader<Bottom, COLUMNS, RUN> bottom;

  struct Weights {
    Dequantized top, bottom;
    // Columns 8 * chunk to 8 * chunk + 7 of the lane's group, against the same of its token.
    DEVICE void multiply(auto& sums, int chunk, uint4 x) const {
      const int i = 4 * chunk;
      mma(sums, top[i], bottom[i], top[i + 1], bottom[i + 1], x.x, x.y);
      mma(sums, top[i + 2], bottom[i + 2], top[i + 3], bottom[i + 3], x.z, x.w);
    }
  };

  static DEVICE int row_in(int tile) { return tile * OUTPUTS + lane() / 4; }

  // A dense product's have no slot.
  static DEVICE WorkItem dense_item(const GemmArgs& args, int index) {
    const int each = (int)args.item_tokens;
    return {0, index * each, 0, (short)least(each, (int)args.tokens - index * each)};
  }

  // The tokens that a block of a step works on.
  template <class Finder>
  static DEVICE WorkItem item(const GemmArgs& args, const Finder& finder, int index, u64& scratch) {
    if constexpr (ROUTING == DENSE) {
      let_next_kernel_start();
      return dense_item(args, index);
    } else {
      return finder.template find<ROUTING == TO_EXPERTS>(index, scratch);
    }
  }

  static DEVICE int input_offset(const GemmArgs& args, const WorkItem& item, int token) {
    const int at = item.first + least(token, item.count - 1);
    return (ROUTING == TO_EXPERTS ? args.assignment(at) / TOP_K : at) * COLUMNS;
  }

  static DEVICE float input_value(half x) { return AFTER_GATE ? from_wide_half(x) : to_float(x); }

  // Past the last column the weights are zero; any finite activations will do.
  static DEVICE int input_column(int step, int piece) {
    return least(step * STEP + 8 * piece, COLUMNS - 8);
  }

  static DEVICE int place(int token, int piece) { return input_place<INTERLEAVED>(token, piece); }

  static DEVICE uint4 read_inputs(const u8* staged, int token, int chunk) {
    const int first = place(token, piece_of<INTERLEAVED>(lane() % 4, 0));
    return *reinterpret_cast<const uint4*>(staged + (first ^ 16 * piece_of<INTERLEAVED>(0, chunk)));
  }

  static DEVICE int output_row(const GemmArgs& args, const WorkItem& item, int token) {
    return ROUTING == FROM_EXPERTS ? args.assignment(item.first + least(token, item.count - 1))
                                   : item.first + token;
  }

  struct Source {
    const Matrix& matrix;
    int row;
  };

  // Within one matrix, the bottom row lies `below` the top one. Rows past the end repeat the last
  // one, and their results are dropped.
  template <bool IS_BOTTOM>
  static DEVICE Source source(const GemmArgs& args, int row, int below) {
    row = least(IS_BOTTOM && EPILOGUE != GATE ? row + below : row, (int)args.rows - 1);
    if constexpr (Activation::ALTERNATING) {
      const bool is_later = 2 * row >= (int)args.rows;
      return {is_later ? args.bottom : args.top,
              2 * row - (is_later ? (int)args.rows : 0) + IS_BOTTOM};
    } else {
      return {IS_BOTTOM ? args.bottom : args.top, row};
    }
  }

  DEVICE void open(const GemmArgs& args, const WorkItem& item, int row, int below = 8) {
    const Source upper = source<false>(args, row, below), lower = source<true>(args, row, below);
    top.open(upper.matrix, item.slot, upper.row);
    bottom.open(lower.matrix, item.slot, lower.row);
  }

  DEVICE void request(u8* stage, int panel) const {
    top.request(stage, panel);
    bottom.request(stage + TOP_BYTES, panel);
  }

  // For one lane of each row.
  DEVICE void request_run(u8* stage, int first, Barrier* barrier) const {
    const int panels = PANELS % RUN ? least(RUN, PANELS - first) : RUN;
    top.request_run(stage, first, panels, barrier);
    bottom.request_run(stage + TOP_BYTES, first, panels, barrier);
  }

  DEVICE void dequantize(const u8* stage, int panel, int group, Weights& out) const {
    top.template dequantize<INTERLEAVED>(stage, panel, group, out.top);
    bottom.template dequantize<INTERLEAVED>(stage + TOP_BYTES, panel, group, out.bottom);
  }

  static DEVICE float2 gains(const GemmArgs& args, const WorkItem& item) {
    const auto factor = [&](const Matrix& matrix) {
      return matrix.factors ? matrix.factors[item.expert] : 1.0f;
    };
    return {(float)args.scale * Top::GAIN * factor(args.top),
            (float)args.scale * Bottom::GAIN * factor(args.bottom)};
  }

  static DEVICE float bias(const GemmArgs& args, const WorkItem& item, const Source& of) {
    if (!of.matrix.bias) return 0;
    return (float)args.scale * of.matrix.bias[item.expert * args.rows + of.row];
  }

  static DEVICE void add_biases(const GemmArgs& args, const WorkItem& item, int row, int below,
                                float& top, float& bottom) {
    if constexpr (BIASED) {
      top += bias(args, item, source<false>(args, row, below));
      bottom += bias(args, item, source<true>(args, row, below));
    }
  }

  // Writes one token's results for a top and a bottom row.
  static DEVICE void finish(const GemmArgs& args, const WorkItem& item, int output_row, int row,
                            float top, float bottom, int below = 8) {
    if (row >= (int)args.rows) return;
    add_biases(args, item, row, below, top, bottom);
    u8* output = args.output + output_row * args.output_stride;
    if constexpr (EPILOGUE == GATE) {
      reinterpret_cast<half*>(output)[row] = to_wide_half(Activation::apply(top, bottom));
    } else {
      write(output, row, top);
      if (row + below < (int)args.rows) write(output, row + below, bottom);
    }
  }

  static DEVICE bool can_finish_two(const GemmArgs& args) {
    return args.rows % 4 == 0 && ((u64)args.output | args.output_stride) % 16 == 0;
  }

  // The same for two such pairs whose outputs are neighbours, with one store and no branch. It
  // leaves outliers and spoilt sums to `recompute`, and then returns false.
  static DEVICE bool finish_two(const GemmArgs& args, const WorkItem& item, u8* to, int row,
                                float2 first, float2 second, bool is_wanted) {
    add_biases(args, item, row, 1, first.x, first.y);
    add_biases(args, item, row + OUTPUTS / 8, 1, second.x, second.y);
    bool is_sound;
    if constexpr (EPILOGUE == GATE) {
      const float low = Activation::apply(first.x, first.y),
                  high = Activation::apply(second.x, second.y);
      is_sound = fits_half(low) & fits_half(high);
      if (is_wanted) *reinterpret_cast<half2*>(to) = to_half2(low, high);
    } else if constexpr (EPILOGUE == HALVES) {
      is_sound =
          fits_half(first.x) & fits_half(first.y) & fits_half(second.x) & fits_half(second.y);
      if (is_wanted)
        *reinterpret_cast<uint2*>(to) = {to_half2(first.x, first.y), to_half2(second.x, second.y)};
    } else {
      is_sound = !(AFTER_GATE && is_spoilt(first.x));
      if (is_wanted & is_sound) write(to, 0, float4{first.x, first.y, second.x, second.y});
    }
    return is_sound | !is_wanted;
  }

  template <class QuantType>
  static DEVICE float float_dot(const Source& of, i64 slot, const half* input) {
    // A row that only pads a step may be all NaN, and must not take long.
    float sum = 0 * input_value(__ldcg(input));
#pragma unroll 1
    for (int group = 0; group < COLUMNS / GROUP && sum == sum; ++group) {
      Dequantized weights;
      RowReader<QuantType, COLUMNS, RUN>::dequantize_in_place(of.matrix, slot, of.row, group,
                                                              weights);
#pragma unroll
      for (int i = 0; i < GROUP / 2; ++i) {
        const half2 x = __ldcg(reinterpret_cast<const half2*>(input + group * GROUP) + i);
        sum += to_float((half)weights[i]) * input_value((half)x) +
               to_float((half)(weights[i] >> 16)) * input_value((half)(x >> 16));
      }
    }
    return sum;
  }

  // Takes the place of `finish` for spoilt sums (outliers.cuh).
  static DEVICE void recompute(const GemmArgs& args, const WorkItem& item, int token, int row,
                               int below = 8) {
    const half* input = args.input + input_offset(args, item, token);
    const float2 gain = gains(args, item);
    float top = 0, bottom = 0;
    if constexpr (EPILOGUE == GATE) {
      top = float_dot<Top>(source<false>(args, row, 8), item.slot, input);
      bottom = float_dot<Bottom>(source<true>(args, row, 8), item.slot, input);
    } else {
#pragma unroll 1
      for (int by = 0; by <= below; by += below)
        top = bottom, bottom = float_dot<Top>(source<true>(args, row, by), item.slot, input);
    }
    finish(args, item, output_row(args, item, token), row, gain.x * top, gain.y * bottom, below);
  }

  // Each output is added to once, so the atomic decides no order; it spares waiting for a load.
  template <class T>
  static DEVICE void write(u8* output, int at, T x) {
    if constexpr (EPILOGUE == ADD) atomicAdd(reinterpret_cast<T*>(output) + at, x);
    else if constexpr (EPILOGUE == HALVES) reinterpret_cast<half*>(output)[at] = to_wide_half(x);
    else reinterpret_cast<T*>(output)[at] = x;
  }
};
