// The operations of layers/elementwise.py. A thread reads a number before it writes its result, so
// the output may be the input.
#pragma once
#include "outliers.cuh"

enum class Function { IDENTITY, SIGMOID, SILU, GELU_TANH, TANH };

template <Function FUNCTION>
DEVICE float evaluate(float x) {
  if (FUNCTION == Function::SIGMOID) return sigmoid(x);
  if (FUNCTION == Function::SILU) return silu(x);
  if (FUNCTION == Function::GELU_TANH)
    return x * sigmoid(1.5957691216f * x * (1 + 0.044715f * x * x));
  return FUNCTION == Function::TANH ? tanhf(x) : x;
}

DEVICE void store_as(float& to, float x) { to = x; }
DEVICE void store_as(half& to, float x) { to = to_wide_half(x); }

// output = outer * by * FUNCTION(inner * input)
template <Function FUNCTION, class Target>
struct Elementwise : Kernel {
  struct Args {
    const float* input;
    i64 input_width;
    const float* by;  // null for ones
    i64 by_token_stride;
    i64 by_column_stride;
    double inner;
    double outer;
    Target* output;
    i64 width;
  };
  static constexpr int THREADS = 256;

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    await_inputs();
    const i64 token = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= args.width) return;
    float x = evaluate<FUNCTION>((float)args.inner * args.input[token * args.input_width + column]);
    if (args.by) x *= args.by[token * args.by_token_stride + column * args.by_column_stride];
    store_as(args.output[token * args.width + column], (float)args.outer * x);
  }
};

struct Reorder : Kernel {
  struct Args {
    const float* input;
    i64 input_width;
    const float* columns;  // whole numbers
    float* output;
    i64 width;
  };
  static constexpr int THREADS = 256;

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    const i64 token = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    const int source = column < args.width ? (int)args.columns[column] : 0;
    await_inputs();
    if (column >= args.width) return;
    args.output[token * args.width + column] = args.input[token * args.input_width + source];
  }
};

// A block for each token and group.
template <int GROUP, class Target>
struct GroupedNorm : Kernel {
  struct Args {
    const float* input;
    const float* weights;  // null for ones
    i64 weight_stride;     // from one group to the next
    double epsilon;
    Target* output;
  };
  static constexpr int THREADS = least(512, ceil_div(GROUP, 32) * 32);
  static constexpr int EACH = ceil_div(GROUP, THREADS);
  static constexpr int SHARED_BYTES = 32 * sizeof(float);

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    await_inputs();
    const i64 first = ((i64)blockIdx.x * gridDim.y + blockIdx.y) * GROUP;
    float x[EACH], squares = 0;
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < EACH; ++i, at += THREADS) {
      x[i] = at < GROUP ? args.input[first + at] : 0.0f;
      squares += x[i] * x[i];
    }
    const float mean = block_sum<THREADS>(squares, &shared<float>()) / GROUP;
    const float gain = rsqrtf(mean + (float)args.epsilon);
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < EACH; ++i, at += THREADS) {
      if (at >= GROUP) break;
      const float by = args.weights ? args.weights[blockIdx.y * args.weight_stride + at] : 1.0f;
      store_as(args.output[first + at], x[i] * gain * by);
    }
  }
};
