// The operations of layers/streams.py, on COUNT streams of WIDTH.
#pragma once
#include "dequantize_grouped.cuh"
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

// MixStreams with gates that are a matrix times the SiLU of a low-rank row. A block takes 32 rows
// of the matrix, which are the same columns of every stream, and TOKENS tokens. A lane holds one
// row's weights for its warp's 32 inputs before the previous kernel has finished.
template <class QuantType, int RANK, int COUNT, int WIDTH, class Target>
struct GateAndMixStreams : Kernel {
  struct Args {
    Matrix matrix;
    double scale;
    const float* low;
    i64 low_stride;
    const half* streams;
    Target* output;
    i64 tokens;
  };
  static constexpr int WARPS = RANK / GROUP, THREADS = RANK, TOKENS = 4;
  static constexpr int RESIDENT_BLOCKS = 1024 / THREADS;
  struct Shared {
    float4 inputs[TOKENS][WARPS][GROUP / 4];
    float parts[TOKENS][WARPS][32];
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    const int column = (blockIdx.x * 32 + lane()) / COUNT, row = lane() % COUNT * WIDTH + column;
    Dequantized weights;
    RowReader<QuantType, RANK, 1>::dequantize_in_place(args.matrix, 0, row, warp(), weights);
    const float factor = args.matrix.factors ? *args.matrix.factors : 1.0f;
    await_inputs();

    Shared& all = shared<Shared>();
    const i64 first = blockIdx.y * TOKENS;
    const int tokens = least<i64>(TOKENS, args.tokens - first);
    const auto stream = [&](int token) {
      return args.streams[(first + least(token, tokens - 1)) * COUNT * WIDTH + row];
    };
    half own = stream(warp());  // under way while the gates are made
#pragma unroll
    for (int token = 0; token < TOKENS; ++token)
      if (token < tokens)
        reinterpret_cast<float*>(all.inputs[token])[threadIdx.x] =
            silu(args.low[(first + token) * args.low_stride + threadIdx.x]);
    __syncwarp();
#pragma unroll 1
    for (int token = 0; token < tokens; ++token) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < GROUP / 4; ++i) {
        const float4 x = all.inputs[token][warp()][i];
        const half2 a = weights[2 * i], b = weights[2 * i + 1];
        sum += x.x * to_float((half)a) + x.y * to_float((half)(a >> 16)) + x.z * to_float((half)b) +
               x.w * to_float((half)(b >> 16));
      }
      all.parts[token][warp()][lane()] = sum;
    }
    __syncthreads();

    for (int token = warp(); token < tokens; token += WARPS) {
      if (token >= WARPS) own = stream(token);
      float gate = 0;
#pragma unroll
      for (int part = 0; part < WARPS; ++part) gate += all.parts[token][part][lane()];
      gate = sigmoid((float)args.scale * QuantType::GAIN * factor * gate);
      const float sum = lane_sum<COUNT>(gate * to_float(own));
      if (lane() % COUNT == 0) store_as(args.output[(first + token) * WIDTH + column], sum / COUNT);
    }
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
