// A prompt's matrix products on Hopper, whose warps multiply in groups of four.
//
// One block stays on each multiprocessor, and the jobs of a launch are dealt out in turn. A job is
// up to 128 tokens by up to 256 rows. One warpgroup, the producer, keeps a ring of activations
// full. The two consumers take different rows, and one unpacks weights while the other multiplies.
#pragma once
#include "dequantize_grouped.cuh"

constexpr int PRODUCERS = 4;  // warps, beside the CONSUMERS

// Each stage holds one step's columns of a job's tokens.
struct Ring {
  static constexpr int STAGES = 4;
  static constexpr int TOKEN_TILE_BYTES = 8 * STEP * 2;
  static constexpr int STAGE_BYTES = PROMPT_ITEM_TOKENS / 8 * TOKEN_TILE_BYTES;
  static constexpr int BYTES = STAGES * (STAGE_BYTES + 2 * sizeof(Barrier));

  static DEVICE u8* stage(u32 turn) { return shared_bytes + turn % STAGES * STAGE_BYTES; }
  static DEVICE Barrier* full(u32 turn) {
    return reinterpret_cast<Barrier*>(shared_bytes + STAGES * STAGE_BYTES) + turn % STAGES;
  }
  static DEVICE Barrier* empty(u32 turn) { return full(turn) + STAGES; }
};

// A warp copies two tiles of eight tokens in each half of a stage, and publishes them two turns on.
struct Producer {
  static constexpr int HALF = PROMPT_ITEM_TOKENS / 2, OWN = HALF / PRODUCERS;
  u32 turn = 0;
  int older_tokens = 0, newer_tokens = 0;  // of the two stages in flight

  static DEVICE int first_token() { return warp() % PRODUCERS * OWN; }
  // Opaque, or the compiler would keep every offset from it in a register of its own.
  static DEVICE int own_tiles(u32 turn) {
    return opaque((int)(Ring::stage(turn) - shared_bytes) + first_token() * STEP * 2);
  }

  // The tensor cores read each word of an operand from 128 bytes, in the order of the lanes.
  static DEVICE void rearrange(int tiles) {
    const int first = tiles + input_place<false>(lane() / 4, lane() % 4 * 4);
    uint4 x[OWN / 2];
#pragma unroll
    for (int i = 0; i < OWN / 2; ++i)
      x[i] = *reinterpret_cast<const uint4*>(shared_bytes + (first ^ i % 4 * 16) +
                                             i / 4 * Ring::TOKEN_TILE_BYTES);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < OWN / 2; ++i) store_by_word(shared_bytes + tiles + 512 * i, x[i]);
  }

  DEVICE void publish_older() {
    await_copies<1>();
    if (!older_tokens) return;
    __syncwarp();
    const int tiles = own_tiles(turn - 2);
#pragma unroll
    for (int first = 0; first < PROMPT_ITEM_TOKENS; first += HALF)
      if (first + first_token() < older_tokens) rearrange(tiles + first * STEP * 2);
    publish_to_warpgroups();
    __syncwarp();
    if (lane() == 0) arrive(Ring::full(turn - 2));
  }

  DEVICE void end_turn(int tokens) {
    commit_copies();
    older_tokens = newer_tokens, newer_tokens = tokens, ++turn;
  }

  // Eight lanes copy half of a token's columns at a time.
  template <class Tile>
  DEVICE void serve(const GemmArgs& args, const WorkItem& item) {
    constexpr int EACH = 2 * OWN / 4;
    const auto later_by = [](int i) { return 4 * i / OWN * HALF + 4 * i % OWN; };
    const int token = opaque(first_token() + lane() / 8), left = item.count - token;
    u32 sources[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i) sources[i] = Tile::input_offset(args, item, token + later_by(i));
#pragma unroll 1
    for (int step = 0; step < ceil_div(Tile::COLUMNS, STEP); ++step) {
      publish_older();
      if (turn >= Ring::STAGES) await_phase(Ring::empty(turn), turn / Ring::STAGES - 1);
      u8* const tiles = shared_bytes + own_tiles(turn);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int piece = 8 * side + lane() % 8;
        const int source = piece_of<Tile::INTERLEAVED>(piece / 4, piece % 4);
        const half* from = opaque(args.input + Tile::input_column(step, source));
        u8* const to = tiles + input_place<false>(lane() / 8, piece);
#pragma unroll
        for (int i = 0; i < EACH; ++i)
          if (later_by(i) < left) copy_async(to + later_by(i) * STEP * 2, from + sources[i]);
      }
      end_turn(item.count);
    }
  }

  DEVICE void drain() {
#pragma unroll 1
    for (int left = 2; left; --left) publish_older(), end_turn(0);
  }
};

// One product's jobs. A consumer fetches its own weights, DEPTH panels ahead, from job to job.
template <class Tile, int ROW_TILES>
struct Jobs {
  static constexpr int STEPS = ceil_div(Tile::COLUMNS, STEP), TOKEN_TILES = PROMPT_ITEM_TOKENS / 8;
  static constexpr int WARP_ROOM = (SHARED_LIMIT - Ring::BYTES) / CONSUMERS / 32 * 32;
  static constexpr int PANEL_BYTES = ROW_TILES * Tile::STAGE_BYTES;
  static constexpr int DEPTH = 2 * PANEL_BYTES <= WARP_ROOM ? 2 : 1;
  static_assert(PANEL_BYTES <= WARP_ROOM);
  // A lane's rows are neighbours if the layout allows, so that its results are one store.
  static constexpr bool ADJOINS =
      !IS_TRANSPOSED<typename Tile::Top> && !IS_TRANSPOSED<typename Tile::Bottom>;
  static constexpr int BELOW = ADJOINS ? 1 : 8;
  static constexpr int LANE_ROWS = Tile::OUTPUTS / 8;  // in one tile

  using Sums = float[ROW_TILES][TOKEN_TILES][4];

  const GemmArgs& args;
  const WorkItem* items;

  DEVICE int first_job() const {
    return (blockIdx.x + gridDim.x - (u32)args.first_block % gridDim.x) % gridDim.x;
  }

  // Without tokens once there is none left. Route lists the unused items last.
  DEVICE WorkItem item_of(int job) const {
    if (job >= (int)args.blocks) return {};
    const int index = job / (u32)args.row_blocks;
    return Tile::ROUTING == DENSE ? Tile::dense_item(args, index) : items[index];
  }

  DEVICE int row_of(int job, int r) const {
    const int first_tile = (job % (u32)args.row_blocks * CONSUMERS + warp()) * ROW_TILES;
    if constexpr (!ADJOINS) return Tile::row_in(first_tile + r);
    return first_tile * Tile::OUTPUTS + (lane() / 4 * ROW_TILES + r) * LANE_ROWS;
  }

  static DEVICE u8* stage(u32 panels_before, int r) {
    return shared_bytes + Ring::BYTES + warp() * WARP_ROOM + panels_before % DEPTH * PANEL_BYTES +
           r * Tile::STAGE_BYTES;
  }

  struct Cursor {
    int job;
    WorkItem item;
    Tile tiles[ROW_TILES];
  };

  DEVICE void open(Cursor& at, int job) const {
    at.job = job, at.item = item_of(job);
#pragma unroll
    for (int r = 0; r < ROW_TILES; ++r) at.tiles[r].open(args, at.item, row_of(job, r), BELOW);
  }

  DEVICE void produce(Producer& producer) const {
#pragma unroll 1
    for (int job = first_job();; job += gridDim.x) {
      const WorkItem item = item_of(job);
      if (item.count == 0) return;
      producer.serve<Tile>(args, item);
    }
  }

  DEVICE void consume(u32& turn) const {
    Cursor ahead, now;
    int panel_ahead = 0;
    const auto request = [&](u32 panels_before, int r) {
      if (ahead.item.count) ahead.tiles[r].request(stage(panels_before, r), panel_ahead);
      commit_copies();
      if (r + 1 == ROW_TILES && ++panel_ahead == Tile::PANELS)
        panel_ahead = 0, open(ahead, ahead.job + gridDim.x);
    };
    open(ahead, first_job());
#pragma unroll
    for (int i = 0; i < DEPTH * ROW_TILES; ++i) request(i / ROW_TILES, i % ROW_TILES);

    u32 panels = 0;
#pragma unroll 1
    for (open(now, first_job()); now.item.count; open(now, now.job + gridDim.x)) {
      Sums sums = {};
#pragma unroll 1
      for (u32 step = 0; step < STEPS; ++step, ++turn) {
        const bool ends_panel = step % 2 || step + 1 == STEPS;
#pragma unroll
        for (int r = 0; r < ROW_TILES; ++r) {
          if (step % 2 == 0)
            r ? await_copies<(DEPTH - 1) * ROW_TILES>() : await_copies<DEPTH * ROW_TILES - 1>();
          __syncwarp();
          typename Tile::Weights weights;
          now.tiles[r].dequantize(stage(panels, r), step / 2, step % 2 * 4 + lane() % 4, weights);
          if (r == 0) await_phase(Ring::full(turn), turn / Ring::STAGES);
          __syncwarp();
          multiply(sums[r], weights, Ring::stage(turn), now.item.count);
          if (ends_panel) request(panels, r);
          await_warpgroup();
        }
        __syncwarp();
        if (lane() == 0) arrive(Ring::empty(turn));
        panels += ends_panel;
      }
      finish(now, sums);
    }
  }

  static DEVICE void multiply(float (*sums)[4], const typename Tile::Weights& weights,
                              const u8* inputs, int tokens) {
    const auto start = [&]<int TILES>() {
      begin_warpgroup();
#pragma unroll
      for (int i = 0; i < GROUP / 2; i += 2)
        warpgroup_mma<TILES, Ring::TOKEN_TILE_BYTES>(sums, weights.top[i], weights.bottom[i],
                                                     weights.top[i + 1], weights.bottom[i + 1],
                                                     inputs + 128 * i);
      commit_warpgroup();
    };
    if (tokens > 64) start.template operator()<16>();
    else if (tokens > 32) start.template operator()<8>();
    else start.template operator()<4>();
  }

  DEVICE void finish(const Cursor& now, const Sums& sums) const {
    const WorkItem& item = now.item;
    int outputs[PROMPT_ITEM_TOKENS / 32];
#pragma unroll
    for (int i = 0; i < PROMPT_ITEM_TOKENS / 32; ++i)
      outputs[i] = Tile::output_row(args, item, 32 * i + lane());
    const float2 gain = Tile::gains(args, item);
    const int first_token = opaque(lane() % 4 * 2), row = row_of(now.job, 0);
    const int left = row < (int)args.rows ? item.count - first_token : 0;
    const auto later_by = [](int i) { return i / 2 * 8 + i % 2; };
    u32 spoilt = 0;
    const auto for_each_token = [&](auto write) {
#pragma unroll
      for (int i = 0; i < 2 * TOKEN_TILES; ++i) {
        if (i % 8 == 0 && later_by(i) >= item.count) break;
        const int token = first_token + later_by(i);
        const int output = Tile::ROUTING == FROM_EXPERTS
                               ? __shfl_sync(ALL_LANES, outputs[i / 8], token)
                               : item.first + token;
        float2 pairs[ROW_TILES];
#pragma unroll
        for (int r = 0; r < ROW_TILES; ++r)
          pairs[r] = {gain.x * sums[r][i / 2][i % 2], gain.y * sums[r][i / 2][2 + i % 2]};
        spoilt |= (u32)!write(output, pairs, later_by(i) < left) << i;
      }
    };
    if (ADJOINS && ROW_TILES == 2 && Tile::can_finish_two(args)) {
      u8* const first = opaque(args.output + Tile::OUTPUT_BYTES * row);
      const int inner = least(row, (int)args.rows - 2 * LANE_ROWS);
      for_each_token([&](u32 output, const float2* pairs, bool is_wanted) {
        u8* const to = first + (u64)output * (u32)args.output_stride;
        return Tile::finish_two(args, item, to, inner, pairs[0], pairs[ROW_TILES - 1], is_wanted);
      });
    } else {
      for_each_token([&](int output, const float2* pairs, bool is_wanted) {
        // An outlier among a token's inputs spoils all of its sums.
        if (!is_wanted || (Tile::AFTER_GATE && is_spoilt(pairs[0].x))) return !is_wanted;
#pragma unroll
        for (int r = 0; r < ROW_TILES; ++r)
          Tile::finish(args, item, output, row_of(now.job, r), pairs[r].x, pairs[r].y, BELOW);
        return true;
      });
    }
#pragma unroll 1
    for (int i = 0; spoilt; ++i, spoilt >>= 1)
#pragma unroll 1
      for (int r = 0; spoilt & 1 && r < ROW_TILES; ++r)
        Tile::recompute(args, item, first_token + later_by(i), row_of(now.job, r), BELOW);
  }
};

// As `Matmul`. Its blocks are jobs here.
template <int COUNT, class... Kinds>
struct Warpgroups : Kernel {
  struct Args {
    GemmArgs products[COUNT];
    Listed finder;
  };
  static constexpr int THREADS = 32 * (CONSUMERS + PRODUCERS), SHARED_BYTES = SHARED_LIMIT;

  static DEVICE void for_each_product(const Args& args, auto work) {
#pragma unroll 1
    for (const GemmArgs& product : args.products) {
      int kind = 0;
      ((sizeof...(Kinds) == 1 || product.kind == kind++ ? work(Kinds{product, args.finder.items})
                                                        : void()),
       ...);
    }
  }

  static DEVICE void run(const Args& args) {
    if (threadIdx.x < Ring::STAGES) {
      open_barrier(Ring::full(threadIdx.x), PRODUCERS);
      open_barrier(Ring::empty(threadIdx.x), CONSUMERS);
    }
    __syncthreads();
    if (__shfl_sync(ALL_LANES, warp(), 0) >= CONSUMERS) {
      give_up_registers<56>();
      Producer producer;
      for_each_product(args, [&](auto jobs) { jobs.produce(producer); });
      producer.drain();
    } else {
      take_registers<224>();
      u32 turn = 0;
      for_each_product(args, [&](auto jobs) { jobs.consume(turn); });
    }
  }
};
