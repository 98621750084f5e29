// Logprobs, as `logprobs_of` in backends/sampling.py defines them. A block to each query.
#pragma once
#include "slices.cuh"

template <int VOCABULARY, int MOST_LOGPROBS>
struct TopLogprobs : Kernel {
  struct Query {
    int row, alternatives, token;
  };
  struct Logprob {
    int id;
    float value;
  };
  struct Args {  // all but the logits are in host memory
    const float* logits;
    const Query* queries;
    const int* tokens;
    Logprob* results;  // for each row, its token's and then the alternatives'
  };
  static constexpr int THREADS = 512;
  static constexpr int SLICES = ceil_div(VOCABULARY, SLICE);
  static_assert(SLICES <= THREADS, "a thread to each slice");
  struct Shared {
    Query query;
    Ranked best[32];
    float sums[32];
    Ranked peaks[SLICES];
    float masses[SLICES];
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  static DEVICE void survey(const float* logits, int slice) {
    SliceLogits values;
    read_slice<VOCABULARY>(logits, slice, values);
    Ranked best{0, ~0u};
#pragma unroll
    for (int j = 0; j < SLICE / 32; ++j)
      if (sort_key(values[j]) > best.key) best = {sort_key(values[j]), (u32)id_in(slice, j)};
    best = warp_best(best);
    float mass = 0;
#pragma unroll
    for (const float logit : values) mass += relative_mass(logit, from_sort_key(best.key), 1);
    mass = lane_sum(mass);
    if (lane() == 0) shared<Shared>().peaks[slice] = best, shared<Shared>().masses[slice] = mass;
  }

  // What comes after `taken` in its own slice.
  static DEVICE Ranked successor(const float* logits, Ranked taken) {
    Ranked next{0, ~0u};
    for (int at = threadIdx.x; at < SLICE; at += THREADS) {
      const u32 id = taken.index / SLICE * SLICE + at;
      const u32 key = id < VOCABULARY ? sort_key(logits[id]) : 0;
      if (key > next.key && (key < taken.key || (key == taken.key && id > taken.index)))
        next = {key, id};
    }
    return block_best<THREADS>(next, shared<Shared>().best);
  }

  static DEVICE void run(const Args& args) {
    await_inputs();
    Shared& all = shared<Shared>();
    if (threadIdx.x == 0) {
      all.query = args.queries[blockIdx.x];
      if (all.query.token < 0) all.query.token = args.tokens[all.query.row];
    }
    __syncthreads();
    const Query query = all.query;
    if (query.token < 0) return;
    const float* logits = args.logits + (i64)query.row * VOCABULARY;
    for (int slice = warp(); slice < SLICES; slice += THREADS / 32) survey(logits, slice);
    __syncthreads();

    Ranked own{0, ~0u};
    if (threadIdx.x < SLICES) own = all.peaks[threadIdx.x];
    const float peak = from_sort_key(block_best<THREADS>(own, all.best).key);
    const float mass =
        own.key ? all.masses[threadIdx.x] * relative_mass(from_sort_key(own.key), peak, 1) : 0;
    const float normaliser = peak + logf(block_sum<THREADS>(mass, all.sums));
    Logprob* results = args.results + query.row * (1 + MOST_LOGPROBS);
    if (threadIdx.x == 0) results[0] = {query.token, logits[query.token] - normaliser};
    for (int i = 1; i <= query.alternatives; ++i) {
      const Ranked best = block_best<THREADS>(own, all.best);
      if (threadIdx.x == 0) results[i] = {(int)best.index, from_sort_key(best.key) - normaliser};
      const Ranked next = successor(logits, best);
      if (threadIdx.x == best.index / SLICE) own = next;
    }
  }
};
