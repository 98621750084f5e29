// A step's product with a small matrix of plain floats, such as a router.
#pragma once
#include "tile.cuh"

// Gemv would leave these to a few blocks that wait for one load after another. Here a block takes
// only ROWS rows, and holds them in registers before the previous kernel has finished.
template <class QuantType, int COLUMNS, int WARPS, int ROWS, int TOKENS>
struct GemvFloat {
  static constexpr int THREADS = 32 * WARPS;
  static constexpr int EACH = ceil_div(COLUMNS, 8 * THREADS);
  using Shared = float[TOKENS * ROWS][WARPS];
  static constexpr int SHARED_BYTES = sizeof(Shared);

  static DEVICE int column(int i) { return 8 * (i * THREADS + threadIdx.x); }
  static DEVICE float dot(half2 a, half2 b) {
    return to_float((half)a) * to_float((half)b) +
           to_float((half)(a >> 16)) * to_float((half)(b >> 16));
  }

  template <class Finder>
  static DEVICE void run(const GemmArgs& args, const Finder&, int block) {
    let_next_kernel_start();
    const int first_row = block % (u32)args.row_blocks * ROWS,
              first_token = block / (u32)args.row_blocks * TOKENS;
    half2 weights[ROWS][EACH][4] = {};
#pragma unroll
    for (int i = 0; i < ROWS * EACH; ++i) {
      const i64 at = least<i64>(first_row + i / EACH, args.rows - 1) * COLUMNS + column(i % EACH);
      if (column(i % EACH) < COLUMNS)
        QuantType::dequantize_eight(
            reinterpret_cast<const u8*>(args.top.codes) + at * QuantType::BLOCK_BYTES,
            weights[i / EACH][i % EACH]);
    }
    await_inputs();

    Shared& parts = shared<Shared>();
#pragma unroll 4
    for (int token = 0; token < TOKENS; ++token) {
      const half* input = args.input + least<i64>(first_token + token, args.tokens - 1) * COLUMNS;
      float sums[ROWS] = {};
#pragma unroll
      for (int i = 0; i < EACH; ++i) {
        const uint4 x = *reinterpret_cast<const uint4*>(input + least(column(i), COLUMNS - 8));
#pragma unroll
        for (int r = 0; r < ROWS; ++r)
          sums[r] += dot(weights[r][i][0], x.x) + dot(weights[r][i][1], x.y) +
                     dot(weights[r][i][2], x.z) + dot(weights[r][i][3], x.w);
      }
#pragma unroll
      for (int r = 0; r < ROWS; ++r)
        if (const float sum = lane_sum(sums[r]); lane() == 0) parts[token * ROWS + r][warp()] = sum;
    }
    __syncthreads();

    const int token = first_token + threadIdx.x / ROWS, row = first_row + threadIdx.x % ROWS;
    if (threadIdx.x >= TOKENS * ROWS || token >= args.tokens || row >= args.rows) return;
    float total = args.top.bias ? args.top.bias[row] : 0;
#pragma unroll
    for (int w = 0; w < WARPS; ++w) total += parts[threadIdx.x][w];
    reinterpret_cast<float*>(args.output + token * args.output_stride)[row] =
        (float)args.scale * total;
  }
};
