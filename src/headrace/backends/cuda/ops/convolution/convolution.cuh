// The SiLU of a dilated, causal, depthwise convolution. A slot is [REACH, channel], oldest first.
#pragma once
#include "common.cuh"

// A thread takes one channel through a whole span.
template <int CHANNELS, int TAPS, int DILATION>
struct Convolve : Kernel {
  struct Args {
    const float* input;
    const Row* rows;
    i64 prompt_tokens;  // 0 in a step, whose rows say where spans start
    const float* weights;
    float* states;
    float* output;
  };
  static constexpr int THREADS = 64;
  static constexpr int REACH = (TAPS - 1) * DILATION;

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    await_inputs();
    const i64 first = blockIdx.x, channel = blockIdx.y * THREADS + threadIdx.x;
    const int tokens = args.prompt_tokens ? (int)args.prompt_tokens : args.rows[first].span_rows;
    if (!tokens || channel >= CHANNELS) return;
    const auto state = [&](i64 slot, int age) {
      return args.states + (slot * REACH + age) * CHANNELS + channel;
    };
    float weights[TAPS], window[REACH + 1];
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) weights[tap] = args.weights[channel * TAPS + tap];
    const int before = args.rows[first].state_in;
#pragma unroll
    for (int i = 0; i < REACH; ++i) window[i] = before < 0 ? 0.0f : *state(before, i);

    for (i64 token = first, end = first + tokens; token < end; ++token) {
      window[REACH] = args.input[token * CHANNELS + channel];
      float sum = 0;
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) sum += weights[tap] * window[tap * DILATION];
      args.output[token * CHANNELS + channel] = silu(sum);
#pragma unroll
      for (int i = 0; i < REACH; ++i) window[i] = window[i + 1];
      if (args.prompt_tokens && token + 1 < end) continue;
      if (const int after = args.rows[token].state_out; after >= 0) {
#pragma unroll
        for (int i = 0; i < REACH; ++i) *state(after, i) = window[i];
      }
    }
  }
};
