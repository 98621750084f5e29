// From router logits to experts: a token's choice, and the guess at the next layer's.
#pragma once
#include "prefetch.cuh"

// A warp's hold on one token's logits. Whatever they are, the ids it gives are valid and distinct.
template <int EXPERTS>
struct Candidates {
  static constexpr int EACH = ceil_div(EXPERTS, 32);
  u32 keys[EACH];  // 0 once taken

  DEVICE Candidates(const float* logits) {
#pragma unroll
    for (int i = 0, expert = lane(); i < EACH; ++i, expert += 32)
      keys[i] = expert < EXPERTS ? most(1u, sort_key(__ldcg(logits + expert))) : 0;
  }

  // Lane i gets the i-th best.
  DEVICE Ranked take(int count) {
    Ranked chosen{};
#pragma unroll 1
    for (int choice = 0; choice < count; ++choice) {
      Ranked best{0, ~0u};
#pragma unroll
      for (int i = 0; i < EACH; ++i)
        if (keys[i] > best.key) best = {keys[i], (u32)(32 * i + lane())};
      best = warp_best(best);
      if (lane() == choice) chosen = best;
#pragma unroll
      for (int i = 0; i < EACH; ++i)
        if (best.index == (u32)(32 * i + lane())) keys[i] = 0;
    }
    return chosen;
  }
};

struct ChoiceArgs {
  const float* logits;
  i64 logit_stride;
  const Row* rows;
  i64 tokens;
  int* experts;  // [token, choice]; negative for padding
  float* weights;
};

// A warp picks one token's experts, and lane i returns the i-th.
template <int EXPERTS, int TOP_K, bool RENORMALISE>
DEVICE int top_k(const ChoiceArgs& args, int token, bool is_padding) {
  static_assert(TOP_K <= 32, "a lane to each choice");
  Candidates<EXPERTS> candidates(args.logits + token * args.logit_stride);
  const Ranked chosen = candidates.take(TOP_K);
  const float peak = from_sort_key(__shfl_sync(ALL_LANES, chosen.key, 0));
  const float mass = lane() < TOP_K ? __expf(from_sort_key(chosen.key) - peak) : 0;
  float total = mass;
#pragma unroll
  for (const u32 key : candidates.keys)
    if (!RENORMALISE && key) total += __expf(from_sort_key(key) - peak);
  total = lane_sum(total);
  if (lane() < TOP_K) {
    args.experts[token * TOP_K + lane()] = is_padding ? -1 : (int)chosen.index;
    args.weights[token * TOP_K + lane()] = mass / total;
  }
  return (int)chosen.index;
}

template <int EXPERTS, int TOP_K, bool RENORMALISE>
struct TopK : Kernel {
  using Args = ChoiceArgs;
  static constexpr int WARPS = 8, THREADS = 32 * WARPS;
  static DEVICE void run(const Args& args) {
    const int token = blockIdx.x * WARPS + warp();
    if (token < args.tokens) top_k<EXPERTS, TOP_K, RENORMALISE>(args, token, false);
  }
};

struct GuessArgs {
  Staging staging;
  const float* logits;  // the next router's, on this layer's input; null where there is none
  i64 breadth;          // how many of a token's best experts are considered
  i64 segments;         // in one of this layer's experts
};

// A block with a thread to each expert lists the likeliest of those that the next layer lacks.
// `votes` has a zeroed cell for each expert.
template <int EXPERTS, int THREADS>
DEVICE void guess(const GuessArgs& args, const ChoiceArgs& choice, const Cache& cache, int* votes,
                  Ranked* scratch) {
  const int first_entry = (int)((cache.layer + 1) * cache.experts), breadth = (int)args.breadth;
  const bool is_missing =
      args.logits && threadIdx.x < EXPERTS && cache.entries[first_entry + threadIdx.x].slot < 0;
  int* guesses = args.staging.rounds->guesses[(args.staging.round() + 1) % 2];
  for (int token = warp(); args.logits && token < choice.tokens; token += THREADS / 32) {
    const bool is_padding = choice.rows[token].position < 0;
    const Ranked likely =
        Candidates<EXPERTS>(args.logits + token * choice.logit_stride).take(breadth);
    if (lane() < breadth && !is_padding) atomicAdd(votes + likely.index, breadth - lane());
  }
  __syncthreads();
  Ranked own{is_missing ? (u32)votes[threadIdx.x] : 0, threadIdx.x};
  for (int i = 0; i < GUESSES; ++i) {
    const Ranked best = block_best<THREADS>(own, scratch);
    if (best.index != threadIdx.x) continue;
    guesses[i] = best.key ? first_entry + threadIdx.x : -1;
    own.key = 0;
  }
}
