// A matrix product for the many tokens of a prompt.
#pragma once
#include "tile.cuh"

// Bound by the tensor cores. Warps take different rows and share the activations, which are
// double-buffered in steps of 128 columns.
template <class Tile, int WARPS, int ROW_TILES, int TOKEN_TILES>
struct Gemm {
  static constexpr int TOKENS = 8 * TOKEN_TILES;
  static constexpr int STEPS = ceil_div(Tile::COLUMNS, STEP);
  static constexpr int BUFFER_BYTES = TOKENS * STEP * 2;
  static constexpr int WARP_BYTES = ROW_TILES * Tile::STAGE_BYTES;
  static constexpr int SHARED_BYTES = 2 * BUFFER_BYTES + WARPS * WARP_BYTES + 16;
  static constexpr int COPIED_AT_ONCE = 2 * WARPS;  // tokens, sixteen threads to each

  static DEVICE void run(const GemmArgs& args, const Listed& finder, int block) {
    const int index = block / (int)args.row_blocks;
    const WorkItem item = Tile::ROUTING == DENSE ? Tile::template dense_item<TOKENS>(args, index)
                                                 : load_item(finder.items + index);
    if (item.count == 0) return;

    const int first_tile = (block % (int)args.row_blocks * WARPS + warp()) * ROW_TILES;
    u8* const own = shared_bytes + 2 * BUFFER_BYTES + warp() * WARP_BYTES;
    Tile tiles[ROW_TILES];
#pragma unroll
    for (int r = 0; r < ROW_TILES; ++r) tiles[r].open(args, item, first_tile + r);
    const auto request_weights = [&](int panel) {
#pragma unroll
      for (int r = 0; r < ROW_TILES; ++r) tiles[r].request(own + r * Tile::STAGE_BYTES, panel);
    };

    const int copied_token = threadIdx.x / 16, piece = threadIdx.x % 16;
    int sources[TOKENS / COPIED_AT_ONCE];
#pragma unroll
    for (int i = 0; i < TOKENS / COPIED_AT_ONCE; ++i)
      sources[i] = Tile::input_offset(args, item, copied_token + i * COPIED_AT_ONCE);
    const auto request_inputs = [&](int step) {
      const half* from = args.input + Tile::input_column(step, piece);
      u8* to = shared_bytes + step % 2 * BUFFER_BYTES + Tile::place(copied_token, piece);
#pragma unroll
      for (int i = 0; i < TOKENS / COPIED_AT_ONCE; ++i)
        if (copied_token + i * COPIED_AT_ONCE < item.count)
          copy_async(to + i * COPIED_AT_ONCE * STEP * 2, from + sources[i]);
    };
    request_weights(0);
    request_inputs(0);
    commit_copies();

    float sums[ROW_TILES][TOKEN_TILES][4] = {};
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step) {
      await_copies<0>();
      __syncthreads();
      if (step + 1 < STEPS) request_inputs(step + 1);
      typename Tile::Weights weights[ROW_TILES];
#pragma unroll
      for (int r = 0; r < ROW_TILES; ++r)
        tiles[r].dequantize(own + r * Tile::STAGE_BYTES, step / 2, step % 2 * 4 + lane() % 4,
                            weights[r]);
      __syncwarp();
      if (step % 2 && step + 1 < STEPS) request_weights(step / 2 + 1);
      commit_copies();
      multiply(sums, weights, shared_bytes + step % 2 * BUFFER_BYTES, item.count);
    }

    const float2 gain = Tile::gains(args, item);
    const auto token_of = [](int i) { return i / 2 * 8 + lane() % 4 * 2 + i % 2; };
    static_assert(2 * TOKEN_TILES * ROW_TILES <= 32, "a bit to each of a lane's results");
    u32 spoilt = 0;
#pragma unroll
    for (int i = 0; i < 2 * TOKEN_TILES; ++i) {
      const int token = token_of(i);
      if (token >= item.count) continue;
      const int output = Tile::output_row(args, item, token);
#pragma unroll
      for (int r = 0; r < ROW_TILES; ++r)
        if (Tile::is_spoilt(sums[r][i / 2][i % 2])) spoilt |= 1u << (i * ROW_TILES + r);
        else
          Tile::finish(args, item, output, first_tile + r, gain.x * sums[r][i / 2][i % 2],
                       gain.y * sums[r][i / 2][2 + i % 2]);
    }
#pragma unroll 1
    for (int bit = 0; spoilt; ++bit, spoilt >>= 1)
      if (spoilt & 1)
        Tile::recompute(args, item, token_of(bit / ROW_TILES), first_tile + bit % ROW_TILES);
  }

  // Several token tiles at a time give the tensor cores independent work; empty ones are skipped.
  static DEVICE void multiply(float (&sums)[ROW_TILES][TOKEN_TILES][4],
                              const typename Tile::Weights (&weights)[ROW_TILES], const u8* inputs,
                              int tokens) {
    constexpr int TOGETHER = Tile::ROUTING == DENSE ? 4 : 2;
#pragma unroll
    for (int first = 0; first < TOKEN_TILES; first += TOGETHER) {
      if (8 * first >= tokens) break;
#pragma unroll
      for (int i = 0; i < 4 * TOGETHER; ++i) {
        const int chunk = i / TOGETHER, n = first + i % TOGETHER;
        const uint4 x = Tile::read_inputs(inputs + 8 * n * STEP * 2, lane() / 4, chunk);
#pragma unroll
        for (int r = 0; r < ROW_TILES; ++r) weights[r].multiply(sums[r][n], chunk, x);
      }
    }
  }
};
