// A matrix product for the many tokens of a prompt, on every GPU but Hopper (warpgroups.cuh).
#pragma once
#include "tile.cuh"

// Bound by the tensor cores. Warps take different rows and share the activations, which pass
// through BUFFERS buffers, each with one step's columns of SLICE tokens. With REPEATS a block goes
// on to further rows without letting its copies run dry. With HALF_SUMS a step is summed in
// float16, and the steps in float32.
template <class Tile, int WARPS, int ROW_TILES, int TOKENS, int SLICE, int BUFFERS, bool HALF_SUMS,
          bool REPEATS>
struct Gemm {
  static constexpr int STEPS = ceil_div(Tile::COLUMNS, STEP);
  static constexpr int TOKEN_TILES = TOKENS / 8, TOKEN_TILE_BYTES = 8 * STEP * 2;
  static constexpr int BUFFER_BYTES = SLICE * STEP * 2;
  static constexpr int WARP_BYTES = ROW_TILES * Tile::STAGE_BYTES;
  static constexpr int PLACES_AT = BUFFERS * BUFFER_BYTES + WARPS * WARP_BYTES;
  static constexpr int SHARED_BYTES = PLACES_AT + (Tile::ROUTING == DENSE ? 16 : 4 * TOKENS);
  static constexpr int COPIED_TOKENS = SLICE / WARPS;  // by each warp
  static constexpr bool MAY_SPOIL = Tile::AFTER_GATE || HALF_SUMS;
  static_assert(COPIED_TOKENS % 2 == 0 && TOKENS % SLICE == 0);

  using Sums = float[ROW_TILES][TOKEN_TILES][4];
  using Weights = typename Tile::Weights[ROW_TILES];

  // For experts: where each token's inputs or outputs lie, whichever are not in order.
  static DEVICE int* places() { return reinterpret_cast<int*>(shared_bytes + PLACES_AT); }
  static DEVICE u8* stage(int r) {
    return shared_bytes + BUFFERS * BUFFER_BYTES + warp() * WARP_BYTES + r * Tile::STAGE_BYTES;
  }
  // Buffers are named by their offsets.
  static DEVICE int after(int buffer) {
    return buffer == (BUFFERS - 1) * BUFFER_BYTES ? 0 : buffer + BUFFER_BYTES;
  }

  // The next slice to send for. After the last step's come the first step's again.
  struct Inputs {
    u32 step, first_token;

    DEVICE void request(const GemmArgs& args, const WorkItem& item, int buffer) {
      const u32 own = warp() * COPIED_TOKENS + lane() / 16, piece = lane() % 16;
      const u32 token = first_token + own;
      const u32 column =
          Tile::COLUMNS % STEP ? Tile::input_column(step, piece) : step * STEP + 8 * piece;
      const half* in_order = opaque(args.input + ((item.first + token) * Tile::COLUMNS + column));
      u8* to =
          shared_bytes + buffer + own * STEP * 2 + Tile::place(lane() / 16, piece) % (STEP * 2);
      const half* from[COPIED_TOKENS / 2];
#pragma unroll
      for (int i = 0; i < COPIED_TOKENS; i += 2)
        from[i / 2] = Tile::ROUTING == TO_EXPERTS ? args.input + (places()[token + i] + column)
                                                  : in_order + i * Tile::COLUMNS;
#pragma unroll
      for (int i = 0; i < COPIED_TOKENS; i += 2)
        if (item.count - (int)token > i) copy_async(to + i * STEP * 2, from[i / 2]);
      commit_copies();
      first_token += SLICE;
      if (first_token >= (u32)item.count) first_token = 0, step = (step + 1) % STEPS;
    }
  };

  static DEVICE void run(const GemmArgs& args, const Listed& finder, int block) {
    const int row_blocks = (int)args.row_blocks, index = block / row_blocks;
    const WorkItem item =
        Tile::ROUTING == DENSE ? Tile::dense_item(args, index) : load_item(finder.items + index);
    if (item.count == 0) return;

    const int row_groups = ceil_div((int)args.rows, WARPS * ROW_TILES * Tile::OUTPUTS);
    const int tile_stride = row_blocks * WARPS * ROW_TILES;
    int passes = REPEATS ? ceil_div(row_groups - block % row_blocks, row_blocks) : 1;
    int first_tile = (block % row_blocks * WARPS + warp()) * ROW_TILES;
    Tile tiles[ROW_TILES];
    const auto open = [&](int first) {
#pragma unroll
      for (int r = 0; r < ROW_TILES; ++r) tiles[r].open(args, item, Tile::row_in(first + r));
    };
    const auto request_weights = [&](int panel) {
#pragma unroll
      for (int r = 0; r < ROW_TILES; ++r) tiles[r].request(stage(r), panel);
    };
    open(first_tile);
    request_weights(0);
    if constexpr (Tile::ROUTING != DENSE) {
      for (int token = threadIdx.x; token < item.count; token += 32 * WARPS)
        places()[token] = Tile::ROUTING == TO_EXPERTS ? Tile::input_offset(args, item, token)
                                                      : Tile::output_row(args, item, token);
      if (Tile::ROUTING == TO_EXPERTS) __syncthreads();
    }
    Inputs inputs{};
#pragma unroll
    for (int i = 0; i < BUFFERS - 1; ++i) inputs.request(args, item, i * BUFFER_BYTES);
    int current = 0, previous = (BUFFERS - 1) * BUFFER_BYTES;
    receive(current, false);

#pragma unroll 1
    for (; passes; --passes, first_tile += tile_stride) {
      Sums sums = {};
#pragma unroll 1
      for (u32 step = 0; step < STEPS; ++step) {
        Weights weights;
#pragma unroll
        for (int r = 0; r < ROW_TILES; ++r)
          tiles[r].dequantize(stage(r), step / 2, step % 2 * 4 + lane() % 4, weights[r]);
        __syncwarp();
        const bool is_last = step + 1 == STEPS, refills = is_last ? passes > 1 : step % 2;
        if (refills) {
          if constexpr (REPEATS) open(first_tile + is_last * tile_stride);
          request_weights(is_last ? 0 : step / 2 + 1);
        }
#pragma unroll
        for (int first = 0; first < TOKENS; first += SLICE) {
          if (first && first >= item.count) break;
          __syncthreads();
          inputs.request(args, item, previous);
          multiply(sums, weights, shared_bytes + current, first / 8, item.count);
          const bool ends_step = first + SLICE >= item.count;
          previous = current, current = after(current);
          receive(current, refills && ends_step && first / SLICE < BUFFERS - 2);
        }
      }
      finish(args, item, sums, first_tile);
    }
    await_copies<0>();
  }

  // Waits for this warp's copies into the buffer, or with `all` for the latest weights too.
  static DEVICE void receive(int buffer, bool all) {
    all ? await_copies<0>() : await_copies<BUFFERS - 2>();
    __syncwarp();
  }

  // Several token tiles at a time give the tensor cores independent work; empty ones are skipped.
  static DEVICE void multiply(Sums& sums, const Weights& weights, const u8* inputs, int first_tile,
                              int tokens) {
    constexpr int TOGETHER = least(SLICE / 8, Tile::ROUTING == DENSE ? 4 : 2);
#pragma unroll
    for (int first = 0; first < SLICE / 8; first += TOGETHER) {
      const int at = first_tile + first;
      const u8* tiles = inputs + first * TOKEN_TILE_BYTES;
      if (first && 8 * at >= tokens) break;
      half2 partial[ROW_TILES][TOGETHER][2] = {};
#pragma unroll
      for (int i = 0; i < 4 * TOGETHER; ++i) {
        const int chunk = i / TOGETHER, n = i % TOGETHER;
        const uint4 x = Tile::read_inputs(tiles + n * TOKEN_TILE_BYTES, lane() / 4, chunk);
#pragma unroll
        for (int r = 0; r < ROW_TILES; ++r)
          if constexpr (HALF_SUMS) weights[r].multiply(partial[r][n], chunk, x);
          else weights[r].multiply(sums[r][at + n], chunk, x);
      }
#pragma unroll
      for (int i = 0; HALF_SUMS && i < 4 * TOGETHER * ROW_TILES; ++i) {
        const int r = i / 4 / TOGETHER, n = i / 4 % TOGETHER;
        sums[r][at + n][i % 4] += to_float((half)(partial[r][n][i % 4 / 2] >> i % 2 * 16));
      }
    }
  }

  static DEVICE void finish(const GemmArgs& args, const WorkItem& item, Sums& sums,
                            int first_tile) {
    const float2 gain = Tile::gains(args, item);
    const int first_token = opaque(lane() % 4 * 2);
    const auto token_of = [&](int i) { return first_token + i / 2 * 8 + i % 2; };
    static_assert(2 * TOKEN_TILES * ROW_TILES <= 64, "a bit to each of a lane's results");
    u64 spoilt = 0;
#pragma unroll
    for (int i = 0; i < 2 * TOKEN_TILES; ++i) {
      if (i % 4 == 0 && 4 * i >= item.count) break;
      const int token = token_of(i);
      if (token >= item.count) continue;
      const int output = Tile::ROUTING == FROM_EXPERTS ? places()[token] : item.first + token;
#pragma unroll
      for (int r = 0; r < ROW_TILES; ++r) {
        const float top = sums[r][i / 2][i % 2], bottom = sums[r][i / 2][2 + i % 2];
        if (MAY_SPOIL && is_spoilt(top + bottom)) spoilt |= 1ull << (i * ROW_TILES + r);
        else
          Tile::finish(args, item, output, Tile::row_in(first_tile + r), gain.x * top,
                       gain.y * bottom);
      }
    }
#pragma unroll 1
    for (int bit = 0; MAY_SPOIL && spoilt; ++bit, spoilt >>= 1)
      if (spoilt & 1)
        Tile::recompute(args, item, token_of(bit / ROW_TILES),
                        Tile::row_in(first_tile + bit % ROW_TILES));
  }
};
