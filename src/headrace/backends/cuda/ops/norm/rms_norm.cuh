// Brings a token's residual stream up to date and normalises it for the next matrix product.
#pragma once
#include "work_item.cuh"

// Adds the results of TOP_K experts in router order, then the shared expert's; with TOP_K 0, none.
template <int WIDTH, int TOP_K, int NORMS>
struct AddAndNormalise : Kernel {
  struct Args {
    float4* hidden;
    const float4* expert_results;  // [token, choice, WIDTH]
    const float* expert_weights;
    const float4* shared_results;  // null for none
    const float* shared_gates;     // null for an ungated shared expert
    i64 gate_stride;
    double scale;
    Notice* notices;  // null for none
    double epsilon;
    struct {
      const float4* weights;  // null for none
      uint2* output;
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
    if (args.shared_results) {
      const float gate =
          args.shared_gates ? sigmoid(args.shared_gates[token * args.gate_stride]) : 1.0f;
      add(sum, gate, args.shared_results[token * QUADS + at]);
    }
    return sum;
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
      x[i] = args.hidden[token * QUADS + at];
      if constexpr (TOP_K > 0) {
        add(x[i], (float)args.scale, mixed(args, token, at));
        args.hidden[token * QUADS + at] = x[i];
      }
      squares += x[i].x * x[i].x + x[i].y * x[i].y + x[i].z * x[i].z + x[i].w * x[i].w;
    }
    if (!args.norms[0].weights) return;
    const float gain =
        rsqrtf(block_sum<THREADS>(squares, &shared<float>()) / WIDTH + (float)args.epsilon);
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < EACH; ++i, at += THREADS)
#pragma unroll
      for (int n = 0; n < NORMS; ++n)
        if (const float4 by = norm[n][i]; at < QUADS)
          args.norms[n].output[token * QUADS + at] = {
              to_half2(x[i].x * gain * by.x, x[i].y * gain * by.y),
              to_half2(x[i].z * gain * by.z, x[i].w * gain * by.w)};
  }
};
