// A matrix product for the few tokens of a step, which is bound by memory.
#pragma once
#include "tile.cuh"

// SPLIT warps share each row's panels, and a round takes one panel for each of them. Warps with the
// same panels but other rows share the activations. Two rounds are in flight, or as many as fit
// ROOM bytes, and dense weights are requested before the previous kernel has finished. A block
// takes over half of ROOM even if it needs less, so that two cannot share it. With BULK, a round's
// panels of each row are one copy.
template <class PlainTile, int WARPS, int SPLIT, int ROW_TILES, int TOKENS, int ROOM, bool BULK>
struct Gemv {
  static constexpr int RUN = BULK ? SPLIT : 1;
  using Tile = typename PlainTile::template InRuns<RUN>;
  static constexpr int TEAMS = WARPS / SPLIT;
  static constexpr int TOKEN_TILES = ceil_div(TOKENS, 8);
  static constexpr int ROUNDS = ceil_div(Tile::PANELS, SPLIT);
  static constexpr int RESULTS = ROW_TILES * TOKEN_TILES;
  static constexpr int WEIGHT_BYTES = ROW_TILES * Tile::STAGE_BYTES;
  static constexpr int SIDE_BYTES = TOKENS * STEP * 2;
  static constexpr int STAGE_BYTES = SPLIT * 2 * SIDE_BYTES + WARPS / RUN * WEIGHT_BYTES;
  static constexpr int WANTED_STAGES = least(most(2, ROOM / STAGE_BYTES), least(ROUNDS, 8));
  static constexpr int STAGES =
      most(1, least(WANTED_STAGES, (SHARED_LIMIT - 64 * TEAMS) / STAGE_BYTES));
  static constexpr int BARRIERS_AT =
      most(STAGES * STAGE_BYTES, WARPS * RESULTS * 32 * (int)sizeof(float4)) + 16;
  static constexpr int SHARED_BYTES =
      most(ROOM / 2 + 1024, BARRIERS_AT + BULK * STAGES * TEAMS * (int)sizeof(Barrier));
  static constexpr int COPIED_TOKENS = ceil_div(TOKENS, TEAMS);  // by each warp

  using Sums = float[ROW_TILES][TOKEN_TILES][4];

  static DEVICE int share() { return warp() % SPLIT; }
  static DEVICE int team() { return warp() / SPLIT; }
  static DEVICE u8* stage(int round) { return shared_bytes + round % STAGES * STAGE_BYTES; }
  static DEVICE u8* inputs(int round, int side) {
    return stage(round) + (2 * share() + side) * SIDE_BYTES;
  }
  static DEVICE u8* weights(int round, int tile) {
    return stage(round) + SPLIT * 2 * SIDE_BYTES + warp() / RUN * WEIGHT_BYTES +
           tile * Tile::STAGE_BYTES;
  }
  static DEVICE Barrier* barrier(int round) {
    return reinterpret_cast<Barrier*>(shared_bytes + BARRIERS_AT) + team() * STAGES +
           round % STAGES;
  }
  // The last of the bytes that pad the stages.
  static DEVICE u64& scratch() { return *reinterpret_cast<u64*>(shared_bytes + BARRIERS_AT - 8); }
  static DEVICE void meet(bool whole_block) { whole_block ? __syncthreads() : __syncwarp(); }

  template <class Finder>
  static DEVICE void run(const GemmArgs& args, const Finder& finder, int block) {
    if constexpr (BULK) {
      if (share() == 0 && lane() < STAGES) open_barrier(barrier(lane()), 8);
      __syncthreads();
    }
    const int row_block = block % (u32)args.row_blocks;
    const WorkItem item = Tile::item(args, finder, block / (u32)args.row_blocks, scratch());
    if (item.count == 0) return await_inputs();

    const int first_tile = (row_block * TEAMS + team()) * ROW_TILES;
    Tile tiles[ROW_TILES];
#pragma unroll
    for (int r = 0; r < ROW_TILES; ++r) tiles[r].open(args, item, Tile::row_in(first_tile + r));
    const auto request_weights = [&](int round) {
      if constexpr (BULK) {
        if (lane() % 4 || lane() / 4 % SPLIT != share()) return;
#pragma unroll
        for (int r = 0; r < ROW_TILES; ++r)
          tiles[r].request_run(weights(round, r), round * SPLIT, barrier(round));
        arrive(barrier(round));
      } else {
        const int panel = round * SPLIT + share();
#pragma unroll
        for (int r = 0; r < ROW_TILES; ++r)
          if (panel < Tile::PANELS) tiles[r].request(weights(round, r), panel);
      }
    };
#pragma unroll
    for (int round = 0; round < STAGES; ++round) request_weights(round);

    int sources[COPIED_TOKENS];
#pragma unroll
    for (int i = 0; i < COPIED_TOKENS; ++i)
      sources[i] = Tile::input_offset(args, item, team() + i * TEAMS);
    const auto request_inputs = [&](int round) {
      const int side = lane() / 16, piece = lane() % 16;
      const half* from =
          args.input + Tile::input_column(2 * (round * SPLIT + share()) + side, piece);
#pragma unroll
      for (int i = 0, token = team(); i < COPIED_TOKENS; ++i, token += TEAMS)
        if (token < item.count)
          copy_async(inputs(round, side) + Tile::place(token, piece), from + sources[i]);
    };
    int outputs[2];  // read now, so that the end need not wait for them
#pragma unroll
    for (int i = 0; i < 2; ++i) outputs[i] = Tile::output_row(args, item, lane() % 4 * 2 + i);
    if constexpr (Tile::ROUTING != TO_EXPERTS) await_inputs();
#pragma unroll
    for (int round = 0; round < STAGES; ++round) request_inputs(round), commit_copies();

    Sums sums = {};
#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
      await_copies<STAGES - 1>();
      if constexpr (BULK) await_phase(barrier(round), round / STAGES);
      meet(TEAMS > 1);
      if (Tile::PANELS % SPLIT == 0 || round * SPLIT + share() < Tile::PANELS)
        multiply(sums, tiles, round);
      if (round + STAGES < ROUNDS) {
        meet(TEAMS > 1 || RUN > 1);
        request_weights(round + STAGES);
        request_inputs(round + STAGES);
      }
      commit_copies();
    }
    finish(args, item, sums, first_tile, outputs);
    // Even if no block needed the kernel before, this one must not end ahead of it.
    if (Tile::ROUTING == TO_EXPERTS && block == 0) await_inputs();
  }

  // Columns of the product past the item's tokens are made of leftovers, and dropped.
  static DEVICE void multiply(Sums& sums, const Tile (&tiles)[ROW_TILES], int round) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      typename Tile::Weights unpacked[ROW_TILES];
#pragma unroll
      for (int r = 0; r < ROW_TILES; ++r)
        tiles[r].dequantize(weights(round, r), round * SPLIT + share(), 4 * side + lane() % 4,
                            unpacked[r]);
#pragma unroll
      for (int i = 0; i < 4 * TOKEN_TILES; ++i) {
        const int chunk = i / TOKEN_TILES, n = i % TOKEN_TILES,
                  token = (8 * n + lane() / 4) % TOKENS;
        const uint4 x = Tile::read_inputs(inputs(round, side), token, chunk);
#pragma unroll
        for (int r = 0; r < ROW_TILES; ++r) unpacked[r].multiply(sums[r][n], chunk, x);
      }
    }
  }

  // Adds up the warps' shares, always in the same order. A lane then has two rows of two tokens.
  static DEVICE void finish(const GemmArgs& args, const WorkItem& item, const Sums& sums,
                            int first_tile, const int (&outputs)[2]) {
    const auto part = [&](int of, int i) -> float4& {
      return (&shared<float4>())[((team() * SPLIT + of) * RESULTS + i) * 32 + lane()];
    };
    const float2 gain = Tile::gains(args, item);
    static_assert(TOKEN_TILES == 1 || Tile::ROUTING == DENSE,
                  "rows of later tokens must be consecutive");
    static_assert(2 * RESULTS <= 32, "a bit to each of a lane's results");
    u32 spoilt = 0;
    const auto token_of = [](int i, int odd) { return i % TOKEN_TILES * 8 + lane() % 4 * 2 + odd; };
    const auto write_token = [&](int i, int odd, float top, float bottom) {
      if (token_of(i, odd) >= item.count) return;
      if (Tile::AFTER_GATE && is_spoilt(top)) spoilt |= 1u << (2 * i + odd);
      else
        Tile::finish(args, item, outputs[odd] + i % TOKEN_TILES * 8,
                     Tile::row_in(first_tile + i / TOKEN_TILES), gain.x * top, gain.y * bottom);
    };
    const auto write = [&](int i, float4 total) {
      write_token(i, 0, total.x, total.z);
      write_token(i, 1, total.y, total.w);
    };
    if constexpr (SPLIT > 1) __syncthreads();
#pragma unroll
    for (int i = 0; i < RESULTS; ++i) {
      const float (&sum)[4] = sums[i / TOKEN_TILES][i % TOKEN_TILES];
      if constexpr (SPLIT > 1) part(share(), i) = {sum[0], sum[1], sum[2], sum[3]};
      else write(i, {sum[0], sum[1], sum[2], sum[3]});
    }
    if constexpr (SPLIT > 1) {
      __syncthreads();
      for (int i = share(); i < RESULTS; i += SPLIT) {
        float4 total{};
#pragma unroll
        for (int of = 0; of < SPLIT; ++of) {
          const float4 x = part(of, i);
          total.x += x.x, total.y += x.y, total.z += x.z, total.w += x.w;
        }
        write(i, total);
      }
    }
#pragma unroll 1
    for (int bit = 0; Tile::AFTER_GATE && spoilt; ++bit, spoilt >>= 1)
      if (spoilt & 1)
        Tile::recompute(args, item, token_of(bit / 2, bit % 2),
                        Tile::row_in(first_tile + bit / 2 / TOKEN_TILES));
  }
};
