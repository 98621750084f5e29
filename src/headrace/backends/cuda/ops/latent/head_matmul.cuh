// Products with one small matrix for each head, from stored weights.
#pragma once
#include "dequantize_grouped.cuh"

DEVICE uint4 eight_halves(const half* from) { return *reinterpret_cast<const uint4*>(from); }
DEVICE uint4 eight_halves(const float* from) {
  const float4 a = reinterpret_cast<const float4*>(from)[0];
  const float4 b = reinterpret_cast<const float4*>(from)[1];
  return {to_half2(a.x, a.y), to_half2(a.z, a.w), to_half2(b.x, b.y), to_half2(b.z, b.w)};
}

// A block unpacks the weights of 32 outputs of one head into shared memory, before the previous
// kernel has finished. Each warp then takes TOKEN_TILES times eight tokens, with lanes as in
// tile.cuh. The grid is (tokens, outputs, heads).
template <class QuantType, int COLUMNS, int INPUTS, bool TRANSPOSED, class Input, int TOKEN_TILES>
struct HeadMatmul : Kernel {
  struct Args {
    Matrix matrix;
    i64 head_rows;  // from one head's matrix to the next
    i64 first_row;
    const Input* input;
    i64 input_stride;  // these two are from one head of a token to the next
    half* output;
    i64 output_stride;
    i64 tokens;
  };
  using Reader = RowReader<QuantType, COLUMNS, 1>;
  static constexpr int WARPS = 8;
  static constexpr int THREADS = 32 * WARPS;
  static constexpr int GROUPS = INPUTS / GROUP;
  // An odd number of groups keeps neighbouring rows in different banks.
  static constexpr int STRIDE = (GROUPS | 1) * GROUP;
  static constexpr int SHARED_BYTES = GROUP * STRIDE * sizeof(half);

  static DEVICE half* weights(int output) { return &shared<half>() + output * STRIDE; }

  static DEVICE void unpack(const Args& args) {
    const int first_row = (int)(blockIdx.z * args.head_rows + args.first_row);
    for (int i = threadIdx.x; i < INPUTS; i += THREADS) {
      Dequantized group;
      if constexpr (TRANSPOSED) {
        Reader::dequantize_in_place(args.matrix, 0, first_row + i, blockIdx.y, group);
#pragma unroll
        for (int j = 0; j < GROUP; ++j) weights(j)[i] = (half)(group[j / 2] >> j % 2 * 16);
      } else {
        const int row = first_row + blockIdx.y * GROUP + i / GROUPS;
        Reader::dequantize_in_place(args.matrix, 0, row, i % GROUPS, group);
        uint4* to = reinterpret_cast<uint4*>(weights(i / GROUPS) + i % GROUPS * GROUP);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          to[j] = {group[4 * j], group[4 * j + 1], group[4 * j + 2], group[4 * j + 3]};
      }
    }
  }

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    unpack(args);
    const float gain = QuantType::GAIN * (args.matrix.factors ? *args.matrix.factors : 1.0f);
    __syncthreads();
    await_inputs();
    const i64 first_token = (blockIdx.x * WARPS + warp()) * 8 * TOKEN_TILES;
    if (first_token >= args.tokens) return;

    const auto head_of = [](i64 token) { return token * gridDim.z + blockIdx.z; };
    const Input* inputs[TOKEN_TILES];
#pragma unroll
    for (int n = 0; n < TOKEN_TILES; ++n) {
      const i64 token = least(first_token + 8 * n + lane() / 4, args.tokens - 1);
      inputs[n] = args.input + head_of(token) * args.input_stride;
    }
    float sums[TOKEN_TILES][2][4] = {};
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      const int column = group * GROUP + lane() % 4 * 8;
      uint4 rows[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) rows[r] = eight_halves(weights(8 * r + lane() / 4) + column);
#pragma unroll
      for (int n = 0; n < TOKEN_TILES; ++n) {
        const uint4 x = eight_halves(inputs[n] + column);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const uint4 top = rows[2 * r], bottom = rows[2 * r + 1];
          mma(sums[n][r], top.x, bottom.x, top.y, bottom.y, x.x, x.y);
          mma(sums[n][r], top.z, bottom.z, top.w, bottom.w, x.z, x.w);
        }
      }
    }

#pragma unroll
    for (int i = 0; i < 2 * TOKEN_TILES; ++i) {
      const i64 token = first_token + i / 2 * 8 + lane() % 4 * 2 + i % 2;
      if (token >= args.tokens) continue;
      half* output = args.output + head_of(token) * args.output_stride + blockIdx.y * GROUP;
#pragma unroll
      for (int r = 0; r < 4; ++r)
        output[8 * r + lane() / 4] = to_half(gain * sums[i / 2][r / 2][r % 2 * 2 + i % 2]);
    }
  }
};
