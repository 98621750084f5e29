// The operations of layers/streams.py, on COUNT streams of WIDTH.
#pragma once
#include "elementwise.cuh"

template <int COUNT, int WIDTH, class Target>
struct MixStreams : Kernel {
  struct Args {
    const half* streams;
    const float* gates;
    Target* output;
  };
  static constexpr int THREADS = 128;

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    await_inputs();
    const i64 token = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= WIDTH) return;
    float sum = 0;
#pragma unroll
    for (int stream = 0; stream < COUNT; ++stream) {
      const i64 at = (token * COUNT + stream) * WIDTH + column;
      sum += sigmoid(args.gates[at]) * to_float(args.streams[at]);
    }
    store_as(args.output[token * WIDTH + column], sum / COUNT);
  }
};

// A block takes one stream of one token, and also writes the norm that the next read starts with.
template <int COUNT, int WIDTH>
struct InjectStreams : Kernel {
  struct Args {
    const float* streams;
    const float* addend;
    const float* logits;
    i64 logit_stride;
    float* total;
    const float* norm;  // null for none
    double epsilon;
    half* normalised;
  };
  static constexpr int THREADS = least(512, ceil_div(WIDTH, 32) * 32);
  static constexpr int EACH = ceil_div(WIDTH, THREADS);
  static constexpr int SHARED_BYTES = 32 * sizeof(float);

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    const i64 token = blockIdx.x, stream = blockIdx.y, first = (token * COUNT + stream) * WIDTH;
    float x[EACH] = {}, norm[EACH] = {}, squares = 0;
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < EACH; ++i, at += THREADS)
      if (args.norm && at < WIDTH) norm[i] = args.norm[stream * WIDTH + at];
    await_inputs();
    const float weight = 2 * sigmoid(args.logits[token * args.logit_stride + stream]);
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < EACH; ++i, at += THREADS)
      if (at < WIDTH) x[i] = args.streams[first + at] + weight * args.addend[token * WIDTH + at];
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < EACH; ++i, at += THREADS) {
      if (at < WIDTH) args.total[first + at] = x[i];
      squares += x[i] * x[i];
    }
    if (!args.norm) return;
    const float mean = block_sum<THREADS>(squares, &shared<float>()) / WIDTH;
    const float gain = rsqrtf(mean + (float)args.epsilon);
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < EACH; ++i, at += THREADS)
      if (at < WIDTH) args.normalised[first + at] = to_half(x[i] * gain * norm[i]);
  }
};

// A block takes one stream of one token. The output may be the keys.
template <int COUNT, int WIDTH>
struct GateStreams : Kernel {
  struct Args {
    const float* keys;
    const float* queries;
    const float* values;
    float* output;
  };
  static constexpr int THREADS = least(512, ceil_div(WIDTH, 32) * 32);
  static constexpr int SHARED_BYTES = 32 * sizeof(float);

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    await_inputs();
    const i64 token = blockIdx.x, first = (token * COUNT + blockIdx.y) * WIDTH;
    float match = 0;
    for (int at = threadIdx.x; at < WIDTH; at += THREADS)
      match += args.keys[first + at] * args.queries[first + at];
    match = block_sum<THREADS>(match, &shared<float>()) * rsqrtf(WIDTH);
    const float root = copysignf(sqrtf(fmaxf(fabsf(match), 1e-6f)), match);
    const float gate = sigmoid(match == 0 ? 0.0f : root);
    for (int at = threadIdx.x; at < WIDTH; at += THREADS)
      args.output[first + at] = gate * args.values[token * WIDTH + at];
  }
};
