// Brings a token's residual stream up to date and normalises it for what comes next.
#pragma once
#include "outliers.cuh"
#include "work_item.cuh"

// What may happen to a sum before it is stored. The additions take another row.
enum class FollowUp { NORMALISE, ADD, ADD_NORMALISED, SCALE, END };

// With SUMS, adds the results of TOP_K experts in router order, then the addend, and passes that
// through the FOLLOW_UPS. Bit n of FLOATS says that norm n is written as float32 rather than
// float16. A block takes one of a token's STREAMS, each of which has its own norm weights.
template <int WIDTH, bool SUMS, int TOP_K, int NORMS, int FLOATS, int STREAMS = 1,
          FollowUp... FOLLOW_UPS>
struct SumAndNorm : Kernel {
  static constexpr int FOLLOW_UP_COUNT = most<int>(1, sizeof...(FOLLOW_UPS));
  struct Args {
    const float4* residual;  // null for zeros
    float4* total;
    const uint2* expert_results;  // [token, choice, WIDTH], as in outliers.cuh
    const float* expert_weights;
    const float4* addend;  // null for none
    const float* gates;    // of the addend; null for none
    i64 gate_stride;
    double scale;
    Notice* notices;  // null for none
    struct {
      const float4* weights;  // null for none
      double epsilon;
      void* output;
    } norms[NORMS];
    const float* stream_logits;
    i64 logit_stride;
    struct {
      const float* weights;  // a norm's, or the one number that scales
      double epsilon;
      const float4* row;
    } follow_ups[FOLLOW_UP_COUNT];
  };
  static constexpr int QUADS = WIDTH / 4;
  static constexpr int THREADS = least(512, ceil_div(QUADS, 32) * 32);
  static constexpr int EACH = ceil_div(QUADS, THREADS);
  static constexpr int SHARED_BYTES = 32 * sizeof(float);

  static DEVICE void add(float4& sum, float weight, float4 x) {
    sum.x += weight * x.x, sum.y += weight * x.y, sum.z += weight * x.z, sum.w += weight * x.w;
  }

  static DEVICE float4 mixed(const Args& args, i64 token, int at) {
    uint2 results[most(1, TOP_K)];
#pragma unroll
    for (int i = 0; i < TOP_K; ++i)
      results[i] = args.expert_results[(token * TOP_K + i) * QUADS + at];
    float4 sum{};
#pragma unroll
    for (int i = 0; i < TOP_K; ++i)
      add(sum, args.expert_weights[token * TOP_K + i], from_wide_halves(results[i]));
    if (args.addend) {
      const float gate = args.gates ? sigmoid(args.gates[token * args.gate_stride]) : 1.0f;
      add(sum, gate, args.addend[token * QUADS + at]);
    }
    return sum;
  }

  static DEVICE void store(void* output, bool is_float, i64 at, float4 x) {
    if (is_float) static_cast<float4*>(output)[at] = x;
    else static_cast<uint2*>(output)[at] = {to_half2(x.x, x.y), to_half2(x.z, x.w)};
  }

  using Quads = float4[EACH];

  static DEVICE void load(Quads& x, const void* from, i64 row = 0) {
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < EACH; ++i, at += THREADS)
      if (from && at < QUADS) x[i] = static_cast<const float4*>(from)[row * QUADS + at];
  }

  static DEVICE float squares_of(float4 x) { return x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w; }

  static DEVICE float4 times(float4 x, float gain, float4 by) {
    return {x.x * gain * by.x, x.y * gain * by.y, x.z * gain * by.z, x.w * gain * by.w};
  }

  static DEVICE void normalise(Quads& x, const Quads& weights, float epsilon) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i) squares += squares_of(x[i]);
    const float gain = rsqrtf(block_sum<THREADS>(squares, &shared<float>()) / WIDTH + epsilon);
#pragma unroll
    for (int i = 0; i < EACH; ++i) x[i] = times(x[i], gain, weights[i]);
  }

  // The follow-ups. All their loads are under way before the first waits for the block.
  struct Chain {
    Quads weights[FOLLOW_UP_COUNT] = {}, rows[FOLLOW_UP_COUNT] = {};

    static DEVICE constexpr FollowUp kind(int n) {
      constexpr FollowUp KINDS[] = {FOLLOW_UPS..., FollowUp::END};
      return KINDS[n];
    }
    static DEVICE constexpr bool adds(int n) {
      return kind(n) == FollowUp::ADD || kind(n) == FollowUp::ADD_NORMALISED;
    }

    DEVICE void load_weights(const Args& args) {
#pragma unroll
      for (int n = 0; n < FOLLOW_UP_COUNT; ++n)
        if (kind(n) == FollowUp::SCALE) weights[n][0].x = *args.follow_ups[n].weights;
        else if (kind(n) == FollowUp::NORMALISE || kind(n) == FollowUp::ADD_NORMALISED)
          load(weights[n], args.follow_ups[n].weights);
    }

    DEVICE void load_rows(const Args& args, i64 row) {
#pragma unroll
      for (int n = 0; n < FOLLOW_UP_COUNT; ++n)
        if (adds(n)) load(rows[n], args.follow_ups[n].row, row);
    }

    DEVICE void apply(const Args& args, Quads& x) {
#pragma unroll
      for (int n = 0; n < FOLLOW_UP_COUNT; ++n) {
        const float epsilon = (float)args.follow_ups[n].epsilon;
        if (kind(n) == FollowUp::NORMALISE) normalise(x, weights[n], epsilon);
        if (kind(n) == FollowUp::ADD_NORMALISED) normalise(rows[n], weights[n], epsilon);
#pragma unroll
        for (int i = 0; i < EACH; ++i)
          if (adds(n)) add(x[i], 1, rows[n][i]);
          else if (kind(n) == FollowUp::SCALE) x[i] = times(x[i], weights[n][0].x, {1, 1, 1, 1});
      }
    }
  };

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    constexpr bool IS_CHAINED = sizeof...(FOLLOW_UPS) > 0;
    const i64 row = blockIdx.x, token = blockIdx.x / STREAMS, stream = blockIdx.x % STREAMS;
    Quads x = {}, norm[NORMS] = {};
    Chain chain;
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < EACH; ++i, at += THREADS)
#pragma unroll
      for (int n = 0; n < NORMS; ++n)
        if (args.norms[n].weights && at < QUADS)
          norm[n][i] = args.norms[n].weights[stream * QUADS + at];
    chain.load_weights(args);
    await_inputs();
    if (args.notices && (int)threadIdx.x < TOP_K) args.notices[threadIdx.x].word = Notice::NONE;
    chain.load_rows(args, row);

    float scale = (float)args.scale, squares = 0;
    if (STREAMS > 1) scale *= 2 * sigmoid(args.stream_logits[token * args.logit_stride + stream]);
    const auto keep = [&](int i, int at) {
      if constexpr (SUMS) args.total[row * QUADS + at] = x[i];
      squares += squares_of(x[i]);
    };
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < EACH; ++i, at += THREADS) {
      if (at >= QUADS) break;
      if (!SUMS || args.residual) x[i] = args.residual[row * QUADS + at];
      if constexpr (SUMS) add(x[i], scale, mixed(args, token, at));
      if constexpr (!IS_CHAINED) keep(i, at);
    }
    if constexpr (IS_CHAINED) {
      chain.apply(args, x);
#pragma unroll
      for (int i = 0, at = threadIdx.x; i < EACH; ++i, at += THREADS)
        if (at < QUADS) keep(i, at);
    }
    if (!args.norms[0].weights) return;
    const float mean = block_sum<THREADS>(squares, &shared<float>()) / WIDTH;
#pragma unroll
    for (int n = 0; n < NORMS; ++n) {
      const float gain = rsqrtf(mean + (float)args.norms[n].epsilon);
#pragma unroll
      for (int i = 0, at = threadIdx.x; i < EACH; ++i, at += THREADS)
        if (at < QUADS)
          store(args.norms[n].output, FLOATS >> n & 1, row * QUADS + at,
                times(x[i], gain, norm[n][i]));
    }
  }
};
