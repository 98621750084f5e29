// What comes before and after the indexer's scores (kernels.py).
#pragma once
#include "attention.cuh"

// Normalises and rotates the queries, appends the token's key, and pools a block that it finishes.
// A warp takes one head of one token. A page is as backends/caches.py says.
template <int HEADS, int DIM, int PAIRS, int BLOCK, int DOWN_PAIRS, int ACROSS_PAIRS>
struct PrepareIndex : Kernel {
  struct Args {
    const float* projected;
    const float* query_norm;
    const float* key_norm;
    double epsilon;
    const float* frequencies;
    double rope_gain;
    half* queries;
    const Row* rows;
    const int* page_table;
    half* pages;
  };
  using Head = PrepareAttention<HEADS, 1, DIM, PAIRS, false, false, false, false, false, DOWN_PAIRS,
                                ACROSS_PAIRS>;
  static constexpr int THREADS = Head::THREADS, SHARED_BYTES = Head::SHARED_BYTES;
  static constexpr int EACH = Head::EACH, PAGE_KEYS = PAGE_TOKENS + PAGE_TOKENS / BLOCK;
  static constexpr int PAGE_HALVES = PAGE_KEYS * DIM + 8 * (PAGE_TOKENS / BLOCK);

  static DEVICE uint4 rotary(const Row& row) {
    const u32 first = row.position - row.lag;
    return {first, first + row.down, first + row.across, 0};
  }

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    await_inputs();
    const i64 token = blockIdx.x;
    const int head = blockIdx.y * Head::WARPS + warp();
    const Row row = args.rows[token];
    if (row.position < 0 || head > HEADS) return;
    const float* own = args.projected + (token * (HEADS + 1) + head) * DIM + lane();
    float x[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i) x[i] = own[32 * i];
    half* to = args.queries + (token * HEADS + head) * DIM;
    uint4 turns = rotary(row);

    if (head == HEADS) {
      const int position = row.position, slot = position % PAGE_TOKENS;
      const i64 number = args.page_table[row.first_page + position / PAGE_TOKENS];
      half* page = args.pages + number * PAGE_HALVES;
      store_head(x, page + slot * DIM);
      uint4& start = reinterpret_cast<uint4*>(page + PAGE_KEYS * DIM)[slot / BLOCK];
      if (position % BLOCK == 0 && lane() == 0) start = turns;
      if ((position + 1) % BLOCK) return;
#pragma unroll
      for (int i = 0; i < EACH; ++i) x[i] = 0;
      for (int age = BLOCK - 1; age >= 0; --age) {
        // A key of this very batch may not have reached its page yet.
        const bool is_new = age <= token && args.rows[token - age].first_page == row.first_page;
        if (age == BLOCK - 1) turns = is_new ? rotary(args.rows[token - age]) : start;
#pragma unroll
        for (int i = 0; i < EACH; ++i)
          x[i] += to_float(is_new ? to_half(own[32 * i - age * (HEADS + 1) * DIM])
                                  : page[(slot - age) * DIM + 32 * i + lane()]) /
                  BLOCK;
      }
      to = page + (PAGE_TOKENS + slot / BLOCK) * DIM;
    }
    normalise_head(x, head == HEADS ? args.key_norm : args.query_norm, (float)args.epsilon);
    Head::rotate(x, args.frequencies, (float)args.rope_gain, turns.x, turns.y - turns.x,
                 turns.z - turns.x);
    store_head(x, to);
  }
};

// Lists one token's TOP best blocks in ascending order, and then its unfinished one. The least
// score that is taken is found a byte at a time, so scores may bunch or tie in any number.
template <int TOP, int BLOCK>
struct ChooseBlocks : Kernel {
  struct Args {
    const u32* scores;  // floats that are not negative, and so sort as their bits do
    i64 stride;
    const Row* rows;
    float* chosen;
  };
  static constexpr int THREADS = 256;
  struct Shared {
    int counts[THREADS], scratch[32], wanted;
    u32 least;
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    await_inputs();
    const i64 token = blockIdx.x;
    const int finished = (args.rows[token].position + 1) / BLOCK, thread = threadIdx.x;
    const u32* scores = args.scores + token * args.stride;
    float* chosen = args.chosen + token * (TOP + 1);
    if (finished <= TOP) {
      for (int i = thread; i <= TOP; i += THREADS) chosen[i] = i;
      return;
    }

    Shared& all = shared<Shared>();
    u32 least_taken = 0, known = 0;
    int wanted = TOP, total;  // of the scores that start with the known bytes
    for (int shift = 24; shift >= 0; shift -= 8) {
      all.counts[thread] = 0;
      __syncthreads();
#pragma unroll 4
      for (int i = thread; i < finished; i += THREADS)
        if (const u32 score = scores[i]; (score & known) == least_taken)
          atomicAdd(&all.counts[255 - (score >> shift & 255)], 1);
      __syncthreads();
      const int count = all.counts[thread],
                above = block_prefix<THREADS>(count, all.scratch, total);
      if (above < wanted && wanted <= above + count)
        all.least = least_taken | (255u - thread) << shift, all.wanted = wanted - above;
      __syncthreads();
      least_taken = all.least, wanted = all.wanted, known |= 255u << shift;
    }

    const int share = ceil_div(finished, THREADS);
    const int first = thread * share, end = least(finished, first + share);
    int better = 0, tied = 0;
    for (int i = first; i < end; ++i)
      better += scores[i] > least_taken, tied += scores[i] == least_taken;
    better = block_prefix<THREADS>(better, all.scratch, total);
    tied = block_prefix<THREADS>(tied, all.scratch, total);
    for (int i = first, at = better + least(tied, wanted); i < end; ++i)
      if (scores[i] > least_taken || (scores[i] == least_taken && tied++ < wanted))
        chosen[at++] = i;
    if (thread == 0) chosen[TOP] = finished;
  }
};
