// From router logits to experts: a token's choice, and the guess at the next layer's.
#pragma once
#include "prefetch.cuh"

// Router in layers/ops.py. BIASED and SCALED say which of ChoiceArgs' tables there are.
template <int EXPERTS_, int TOP_K_, bool RENORMALISE_, bool SIGMOID_, bool BIASED_, int GROUPS_,
          int CHOSEN_GROUPS_, bool SCALED_>
struct Router {
  static constexpr int EXPERTS = EXPERTS_, TOP_K = TOP_K_;
  static constexpr int GROUPS = GROUPS_, CHOSEN_GROUPS = CHOSEN_GROUPS_;
  static constexpr bool RENORMALISE = RENORMALISE_, SIGMOID = SIGMOID_;
  static constexpr bool BIASED = BIASED_, SCALED = SCALED_;
};

// A warp's hold on one token's logits. Whatever they are, the ids it gives are valid and distinct.
template <class R>
struct Candidates {
  static constexpr int EACH = ceil_div(R::EXPERTS, 32);
  static constexpr bool GROUPED = R::CHOSEN_GROUPS < R::GROUPS;
  u32 keys[EACH];  // 0 once taken

  DEVICE Candidates(const float* logits, const float* bias) {
    const auto merit = [&](int expert) {
      const float logit = __ldcg(logits + expert);
      if constexpr (R::BIASED) return sigmoid(logit) + bias[expert];
      else return GROUPED ? sigmoid(logit) : logit;
    };
#pragma unroll
    for (int i = 0, expert = lane(); i < EACH; ++i, expert += 32)
      keys[i] = expert < R::EXPERTS ? most(1u, sort_key(merit(expert))) : 0;
    if constexpr (GROUPED) demote_groups();
  }

  // The experts of groups that are not chosen come last. Lane g judges group g.
  DEVICE void demote_groups() {
    constexpr int SIZE = R::EXPERTS / R::GROUPS;
    u32 own = 0;
#pragma unroll
    for (int group = 0; group < R::GROUPS; ++group) {
      u32 first = 0, second = 0;
#pragma unroll
      for (int i = 0; i < EACH; ++i) {
        const u32 key = (32 * i + lane()) / SIZE == group ? keys[i] : 0;
        second = most(second, least(first, key));
        first = most(first, key);
      }
      const Ranked best = warp_best({first, (u32)lane()});
      second = __reduce_max_sync(ALL_LANES, best.index == (u32)lane() ? second : first);
      const float sum = from_sort_key(best.key) + (SIZE > 1 ? from_sort_key(second) : 0);
      if (lane() == group) own = sort_key(sum);
    }
    int ahead = 0;
#pragma unroll
    for (int group = 0; group < R::GROUPS; ++group) {
      const u32 other = __shfl_sync(ALL_LANES, own, group);
      ahead += other > own || (other == own && group < lane());
    }
#pragma unroll
    for (int i = 0; i < EACH; ++i)
      if (__shfl_sync(ALL_LANES, ahead, (32 * i + lane()) / SIZE % 32) >= R::CHOSEN_GROUPS)
        keys[i] = least(keys[i], 1u);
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
  const float* bias;
  const float* scales;
};

// A warp picks one token's experts, and lane i returns the i-th.
template <class R>
DEVICE int top_k(const ChoiceArgs& args, int token, bool is_padding) {
  constexpr int TOP_K = R::TOP_K;
  static_assert(TOP_K <= 32, "a lane to each choice");
  const float* logits = args.logits + token * args.logit_stride;
  Candidates<R> candidates(logits, args.bias);
  const Ranked chosen = candidates.take(TOP_K);
  float mass, total;
  if constexpr (R::SIGMOID) {
    mass = lane() < TOP_K ? sigmoid(__ldcg(logits + chosen.index)) : 0;
    total = R::RENORMALISE ? lane_sum(mass) + 1e-20f : 1;
  } else {
    const float peak = from_sort_key(__shfl_sync(ALL_LANES, chosen.key, 0));
    total = mass = lane() < TOP_K ? __expf(from_sort_key(chosen.key) - peak) : 0;
#pragma unroll
    for (const u32 key : candidates.keys)
      if (!R::RENORMALISE && key) total += __expf(from_sort_key(key) - peak);
    total = lane_sum(total);
  }
  if constexpr (R::SCALED) mass *= args.scales[chosen.index];
  if (lane() < TOP_K) {
    args.experts[token * TOP_K + lane()] = is_padding ? -1 : (int)chosen.index;
    args.weights[token * TOP_K + lane()] = mass / total;
  }
  return (int)chosen.index;
}

template <class R>
struct TopK : Kernel {
  using Args = ChoiceArgs;
  static constexpr int WARPS = 8, THREADS = 32 * WARPS;
  static DEVICE void run(const Args& args) {
    const int token = blockIdx.x * WARPS + warp();
    if (token < args.tokens) top_k<R>(args, token, false);
  }
};

struct GuessArgs {
  Staging staging;
  const float* logits;  // the next router's, on this layer's input; null where there is none
  const float* bias;    // the next router's
  i64 breadth;          // how many of a token's best experts are considered
  i64 segments;         // in one of this layer's experts
};

// A block with a thread to each expert lists the likeliest of those that the next layer lacks.
// `votes` has a zeroed cell for each expert.
template <class R, int THREADS>
DEVICE void guess(const GuessArgs& args, const ChoiceArgs& choice, const Cache& cache, int* votes,
                  Ranked* scratch) {
  const int first_entry = (int)((cache.layer + 1) * cache.experts), breadth = (int)args.breadth;
  const bool is_missing =
      args.logits && threadIdx.x < R::EXPERTS && cache.entries[first_entry + threadIdx.x].slot < 0;
  int* guesses = args.staging.rounds->guesses[(args.staging.round() + 1) % 2];
  for (int token = warp(); args.logits && token < choice.tokens; token += THREADS / 32) {
    const bool is_padding = choice.rows[token].position < 0;
    const Ranked likely =
        Candidates<R>(args.logits + token * choice.logit_stride, args.bias).take(breadth);
    if (lane() < breadth && !is_padding) atomicAdd(votes + likely.index, breadth - lane());
  }
  if (threadIdx.x == 0) args.staging.rounds->sure_guesses = 0;
  __syncthreads();
  Ranked own{is_missing ? (u32)votes[threadIdx.x] : 0, threadIdx.x};
  for (int i = 0; i < GUESSES; ++i) {
    const Ranked best = block_best<THREADS>(own, scratch);
    if (best.index != threadIdx.x) continue;
    guesses[i] = best.key ? first_entry + threadIdx.x : -1;
    if ((int)best.key > breadth - R::TOP_K) args.staging.rounds->sure_guesses = i + 1;
    own.key = 0;
  }
}
