// Brings a token's residual stream up to date and normalises it for what comes next.
#pragma once
#include "work_item.cuh"

// With SUMS, adds the results of TOP_K experts in router order, then the addend. Bit n of FLOATS
// says that norm n is written as float32 rather than float16.
template <int WIDTH, bool SUMS, int TOP_K, int NORMS, int FLOATS>
struct SumAndNorm : Kernel {
  struct Args {
    const float4* residual;  // null for zeros
    float4* total;
    const float4* expert_results;  // [token, choice, WIDTH]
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
  };
  static constexpr int QUADS = WIDTH / 4;
  static constexpr int THREADS = least(512, ceil_div(QUADS, 32) * 32);
  static constexpr int EACH = ceil_div(QUADS, THREADS);
  static constexpr int SHARED_BYTES = 32 * sizeof(float);

  static DEVICE void add(float4& sum, float weight, float4 x) {
    sum.x += weight * x.x, sum.y += weight * x.y, sum.z += weight * x.z, sum.w += weight * x.w;
  }

  static DEVICE float4 mixed(const Args& args, i64 token, int at) {
    float4 sum{};
#pragma unroll
    for (i64 choice = token * TOP_K; choice < token * TOP_K + TOP_K; ++choice)
      add(sum, args.expert_weights[choice], args.expert_results[choice * QUADS + at]);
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

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    const i64 token = blockIdx.x;
    float4 x[EACH] = {}, norm[NORMS][EACH] = {};
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < EACH; ++i, at += THREADS)
#pragma unroll
      for (int n = 0; n < NORMS; ++n)
        if (args.norms[n].weights && at < QUADS) norm[n][i] = args.norms[n].weights[at];
    await_inputs();
    if (args.notices && (int)threadIdx.x < TOP_K) args.notices[threadIdx.x].word = Notice::NONE;

    float squares = 0;
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < EACH; ++i, at += THREADS) {
      if (at >= QUADS) break;
      if (!SUMS || args.residual) x[i] = args.residual[token * QUADS + at];
      if constexpr (SUMS) {
        add(x[i], (float)args.scale, mixed(args, token, at));
        args.total[token * QUADS + at] = x[i];
      }
      squares += x[i].x * x[i].x + x[i].y * x[i].y + x[i].z * x[i].z + x[i].w * x[i].w;
    }
    if (!args.norms[0].weights) return;
    const float mean = block_sum<THREADS>(squares, &shared<float>()) / WIDTH;
#pragma unroll
    for (int n = 0; n < NORMS; ++n) {
      const float gain = rsqrtf(mean + (float)args.norms[n].epsilon);
#pragma unroll
      for (int i = 0, at = threadIdx.x; i < EACH; ++i, at += THREADS)
        if (const float4 by = norm[n][i]; at < QUADS)
          store(args.norms[n].output, FLOATS >> n & 1, token * QUADS + at,
                {x[i].x * gain * by.x, x[i].y * gain * by.y, x[i].z * gain * by.z,
                 x[i].w * gain * by.w});
    }
  }
};
