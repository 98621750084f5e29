// A lone token's product with integer codes, which are multiplied as they are.
//
// Its activations become 16-bit integers with a step for each group, which loses no more than their
// float16 has. That takes under half the instructions of unpacking for the tensor cores.
#pragma once
#include "tile.cuh"

// The two groups of activations that a lane takes at a time.
struct alignas(16) GroupPair {
  u32 codes[2][GROUP / 2];
  int sums[2][2];  // of the codes of each half of a group
  float steps[2];
  u8 padding[24];  // to an odd number of chunks, which keeps neighbouring lanes in different banks

  DEVICE float times(const Integers& weights, int group) const {
    float total = 0;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      int sum = weights.bias == SIGNED ? 0 : -weights.bias * sums[group][side];
#pragma unroll
      for (int q = 4 * side; q < 4 * side + 4; ++q) {
        const u32 first = codes[group][2 * q], second = codes[group][2 * q + 1];
        sum = weights.bias == SIGNED ? dot4<true>(first, second, weights.bytes[q], sum)
                                     : dot4<false>(first, second, weights.bytes[q], sum);
      }
      total += weights.scales[side] * (float)sum;
      if (weights.has_offsets) total += weights.offsets[side] * (float)sums[group][side];
    }
    return total * steps[group];
  }
};

// Each warp streams its own rows through STAGES stages, a top and a bottom row to every LANES
// lanes, and a slice of eight panels in a turn. It asks for dense weights before the previous
// kernel has finished.
template <class Tile, int WARPS, int STAGES>
struct Dot {
  static constexpr int COLUMNS = Tile::COLUMNS, PAIRS = ceil_div(COLUMNS, 2 * GROUP);
  static constexpr int LANES = PAIRS > 16 ? 32 : PAIRS > 8 ? 16 : 8, ROWS = 32 / LANES;
  static constexpr int SLICES = ceil_div(PAIRS, 32);
  static constexpr int OUTPUTS = ROWS * Tile::OUTPUTS / 8;  // of a warp at a time

  template <class QuantType>
  struct Side {
    static constexpr int PANEL_BYTES = RowReader<QuantType, COLUMNS, 1>::PANEL_BYTES;
    static constexpr int ROW_BYTES = RowReader<QuantType, COLUMNS, 1>::ROW_BYTES;
    static constexpr int SLICE_BYTES = least(ROW_BYTES, 8 * PANEL_BYTES);
    static constexpr int SKEWED = ROW_BYTES % 16 ? 15 : 0;
    static constexpr int STRIDE = 16 * ceil_div(SLICE_BYTES + SKEWED, 16);

    static DEVICE int skew(const u8* row) { return (int)(u64)row & SKEWED; }

    static DEVICE void request(u8* stage, const u8* row, int slice) {
      constexpr int LAST = 16 * ceil_div(ROW_BYTES - (SLICES - 1) * SLICE_BYTES + SKEWED, 16);
      const int own = lane() % LANES * 16, bytes = slice + 1 < SLICES ? STRIDE : LAST;
      const u8* from = opaque(row + slice * SLICE_BYTES - skew(row) + own);
      u8* to = stage + lane() / LANES * STRIDE + own;
#pragma unroll
      for (int at = 0; at < STRIDE; at += 16 * LANES)
        if (at + 16 * LANES <= LAST || at + own < bytes) copy_async(to + at, from + at);
    }

    static DEVICE float multiply(const u8* stage, const u8* row, int pair, const GroupPair& x) {
      // A lane with blocks of its own starts at them, so that their alignment is known.
      constexpr int SHARING = QuantType::BLOCK_WEIGHTS > 2 * GROUP ? 4 : 1;
      constexpr int OWN_BYTES = PANEL_BYTES * SHARING / 4;
      const u8* own =
          stage + lane() / LANES * STRIDE + skew(row) + lane() % LANES / SHARING * OWN_BYTES;
      if constexpr ((ROW_BYTES | OWN_BYTES) % 4 == 0)
        own = static_cast<const u8*>(__builtin_assume_aligned(own, 4));
      float sum = 0;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Integers weights;
        QuantType::dequantize({own, nullptr, 0, lane() % SHARING * 2 + i}, weights);
        if (COLUMNS % (2 * GROUP) == 0 || (2 * pair + i) * GROUP < COLUMNS)
          sum += x.times(weights, i);
      }
      return sum;
    }
  };
  using Top = Side<typename Tile::Top>;
  using Bottom = Side<typename Tile::Bottom>;

  static constexpr int TOP_BYTES = ROWS * Top::STRIDE;
  static constexpr int STAGE_BYTES = TOP_BYTES + ROWS * Bottom::STRIDE;
  static constexpr int INPUTS_AT = WARPS * STAGES * STAGE_BYTES;
  static constexpr int SCRATCH_AT = INPUTS_AT + PAIRS * sizeof(GroupPair);
  static constexpr int SHARED_BYTES = SCRATCH_AT + 16;

  static DEVICE u8* stage(u32 turn) {
    return shared_bytes + (warp() * STAGES + turn % STAGES) * STAGE_BYTES;
  }
  static DEVICE GroupPair* inputs() {
    return reinterpret_cast<GroupPair*>(shared_bytes + INPUTS_AT);
  }

  // Four lanes round a group. Whatever is not finite makes its step so.
  static DEVICE void round_inputs(const half* input) {
    constexpr int PIECES = COLUMNS / 8, EACH = ceil_div(PIECES, 32 * WARPS);
    constexpr float LARGEST_CODE = 32760, ROUNDER = 0x1.8p23f;
    uint4 loaded[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i)
      loaded[i] = __ldcg(reinterpret_cast<const uint4*>(input) +
                         least<int>(i * 32 * WARPS + threadIdx.x, PIECES - 1));
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const u32 words[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
      float x[8];
      u32 largest = 0, codes[4];
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        x[j] = Tile::input_value((half)(words[j / 2] >> j % 2 * 16));
        largest = most(largest, __float_as_uint(x[j]) & 0x7fffffffu);
      }
      largest = most(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
      largest = most(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
      const float gain = largest ? __fdividef(LARGEST_CODE, __uint_as_float(largest)) : 0;
#pragma unroll
      for (int j = 0; j < 4; ++j)
        codes[j] = __byte_perm(__float_as_uint(x[2 * j] * gain + ROUNDER),
                               __float_as_uint(x[2 * j + 1] * gain + ROUNDER), 0x5410);
      int sum = dot4<false>(codes[0], codes[1], each_byte(1), 0);
      sum = dot4<false>(codes[2], codes[3], each_byte(1), sum);
      sum += __shfl_xor_sync(ALL_LANES, sum, 1);
      if (const int piece = i * 32 * WARPS + threadIdx.x; piece < PIECES) {
        GroupPair& pair = inputs()[piece / 8];
        reinterpret_cast<uint4*>(pair.codes)[piece % 8] = {codes[0], codes[1], codes[2], codes[3]};
        if (piece % 2 == 0) pair.sums[piece / 4 % 2][piece / 2 % 2] = sum;
        if (piece % 4 == 0)
          pair.steps[piece / 4 % 2] = __uint_as_float(largest) * (1 / LARGEST_CODE);
      }
    }
  }

  template <class Finder>
  static DEVICE void run(const GemmArgs& args, const Finder& finder, int block) {
    u64& scratch = *reinterpret_cast<u64*>(shared_bytes + SCRATCH_AT);
    const WorkItem item = Tile::item(args, finder, block / (u32)args.row_blocks, scratch);
    if (item.count == 0) return await_inputs();

    // The shuffle tells the compiler that the lanes stay together.
    const int first =
        __shfl_sync(ALL_LANES, block % (u32)args.row_blocks * WARPS + warp(), 0) * OUTPUTS;
    const int stride = (int)args.row_blocks * WARPS * OUTPUTS;
    const auto row_of = [&](u32 turn) { return first + (int)(turn / SLICES) * stride; };
    const auto open = [&](u32 turn) {
      Tile tile;
      tile.open(args, item, row_of(turn) + lane() / LANES, ROWS);
      return tile;
    };
    const auto request = [&](u32 turn) {
      if (row_of(turn) < (int)args.rows) {
        const Tile tile = open(turn);
        Top::request(stage(turn), tile.top.codes.row, turn % SLICES);
        Bottom::request(stage(turn) + TOP_BYTES, tile.bottom.codes.row, turn % SLICES);
      }
      commit_copies();
    };
#pragma unroll
    for (int turn = 0; turn < STAGES; ++turn) request(turn);
    const float2 gain = Tile::gains(args, item);
    const int output = Tile::output_row(args, item, 0);
    if constexpr (Tile::ROUTING != TO_EXPERTS) await_inputs();
    round_inputs(args.input + Tile::input_offset(args, item, 0));
    __syncthreads();

    GroupPair x = inputs()[least(lane() % LANES, PAIRS - 1)];
    float top = 0, bottom = 0;
#pragma unroll 1
    for (u32 turn = 0; row_of(turn) < (int)args.rows; ++turn) {
      await_copies<STAGES - 1>();
      __syncwarp();
      if (const int pair = turn % SLICES * 32 + lane() % LANES;
          PAIRS % LANES == 0 || pair < PAIRS) {
        if constexpr (SLICES > 1) x = inputs()[pair];
        const Tile tile = open(turn);
        top += Top::multiply(stage(turn), tile.top.codes.row, pair, x);
        bottom += Bottom::multiply(stage(turn) + TOP_BYTES, tile.bottom.codes.row, pair, x);
      }
      __syncwarp();
      request(turn + STAGES);
      if ((turn + 1) % SLICES) continue;
      top = gain.x * lane_sum<LANES>(top), bottom = gain.y * lane_sum<LANES>(bottom);
      if (lane() % LANES == 0)
        Tile::finish(args, item, output, row_of(turn) + lane() / LANES, top, bottom, ROWS);
      top = bottom = 0;
    }
    // Even if no block needed the kernel before, this one must not end ahead of it.
    if (Tile::ROUTING == TO_EXPERTS && block == 0) await_inputs();
  }
};
