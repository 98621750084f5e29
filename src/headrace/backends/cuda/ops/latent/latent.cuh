// What comes before and after attention over latents (flash.py).
#pragma once
#include "common.cuh"

// Completes the absorbed queries with their rotary parts, and appends each token's entry to its
// page. A warp takes one head, or the rotary key, or the latent. Pages are as they are exported.
template <int HEADS, int PLAIN, int RANK, int ROPE, bool INTERLEAVED, bool EIGHT_BIT>
struct PrepareLatent : Kernel {
  struct Args {
    const float* queries;
    const float* compressed;
    const float* norm;
    double epsilon;
    const float* frequencies;
    double rope_gain;
    half* absorbed;
    const Row* rows;
    const int* page_table;
    u8* pages;
    float* page_scales;
  };
  static constexpr int WARPS = 4;
  static constexpr int THREADS = 32 * WARPS;
  static constexpr int WIDTH = RANK + ROPE;

  static DEVICE void rotate(const Args& args, const float* from, int position,
                            float (&x)[ROPE / 32]) {
#pragma unroll
    for (int i = 0; i < ROPE / 32; ++i) {
      const int own = 32 * i + lane(), other = INTERLEAVED ? own ^ 1 : (own + ROPE / 2) % ROPE;
      const float frequency = args.frequencies[INTERLEAVED ? own / 2 : least(own, other)];
      // Whole turns come off in float64, where a late position loses no precision.
      const double turns = (double)position * frequency * 0.15915494309189535;
      const float angle = 6.283185307179586f * (float)(turns - rint(turns));
      const float sine = own < other ? -__sinf(angle) : __sinf(angle);
      x[i] = (float)args.rope_gain * (from[own] * __cosf(angle) + from[other] * sine);
    }
  }

  static DEVICE void normalise(const Args& args, const float* from, float (&x)[RANK / 32]) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < RANK / 32; ++i) x[i] = from[32 * i + lane()], squares += x[i] * x[i];
    const float gain = rsqrtf(lane_sum(squares) / RANK + (float)args.epsilon);
#pragma unroll
    for (int i = 0; i < RANK / 32; ++i) x[i] *= gain * args.norm[32 * i + lane()];
  }

  template <int EACH>
  static DEVICE void store(const float (&x)[EACH], half* to) {
#pragma unroll
    for (int i = 0; i < EACH; ++i) to[32 * i + lane()] = to_half(x[i]);
  }

  template <int EACH>
  static DEVICE void append(const Args& args, const float (&x)[EACH], i64 page, int slot,
                            bool is_latent) {
    const i64 at = (page * PAGE_TOKENS + slot) * WIDTH + (is_latent ? 0 : RANK);
    if constexpr (EIGHT_BIT) {
      u32 largest = 0;  // as bits, so that NaN wins and is not lost
#pragma unroll
      for (int i = 0; i < EACH; ++i) largest = most(largest, __float_as_uint(fabsf(x[i])));
      const float step = __uint_as_float(__reduce_max_sync(ALL_LANES, largest)) / 127;
#pragma unroll
      for (int i = 0; i < EACH; ++i)
        args.pages[at + 32 * i + lane()] = step > 0 ? (u8)(int)rintf(x[i] / step) : 0;
      if (lane() == 0) args.page_scales[(2 * page + is_latent) * PAGE_TOKENS + slot] = step;
    } else {
      store(x, reinterpret_cast<half*>(args.pages) + at);
    }
  }

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    const i64 token = blockIdx.x;
    const int head = blockIdx.y * WARPS + warp();
    const Row row = args.rows[token];
    const int slot = row.position % PAGE_TOKENS;
    const int page =
        row.position < 0 ? 0 : args.page_table[row.first_page + row.position / PAGE_TOKENS];
    await_inputs();
    if (row.position < 0) return;

    float rotated[ROPE / 32], latent[RANK / 32];
    if (head < HEADS) {
      const i64 query = token * HEADS + head;
      rotate(args, args.queries + query * (PLAIN + ROPE) + PLAIN, row.position, rotated);
      store(rotated, args.absorbed + query * WIDTH + RANK);
    } else if (head == HEADS) {
      rotate(args, args.compressed + token * WIDTH + RANK, row.position, rotated);
      append(args, rotated, page, slot, false);
    } else if (head == HEADS + 1) {
      normalise(args, args.compressed + token * WIDTH, latent);
      append(args, latent, page, slot, true);
    }
  }
};

// Merges the splits of one head of one token. A thread takes one dimension.
template <int RANK, int SPLITS>
struct MergeLatent : Kernel {
  struct Args {
    const float* partial;     // [token, head, split, RANK], each split normalised by itself
    const float* log_masses;  // [token, head, split], base 2; minus infinity for an empty split
    half* output;
    i64 output_stride;
  };
  static constexpr int THREADS = 32;

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    await_inputs();
    const i64 head = blockIdx.x;
    const int dimension = blockIdx.y * THREADS + threadIdx.x;
    float logs[SPLITS], values[SPLITS], peak = -1e30f, sum = 0, mass = 0;
#pragma unroll
    for (int i = 0; i < SPLITS; ++i) {
      logs[i] = args.log_masses[head * SPLITS + i];
      values[i] = args.partial[(head * SPLITS + i) * RANK + dimension];
      peak = fmaxf(peak, logs[i]);
    }
#pragma unroll
    for (int i = 0; i < SPLITS; ++i) {
      const float share = exp2f(logs[i] - peak);
      if (logs[i] != -infinity()) sum += share * values[i];  // else it was never written
      mass += share;
    }
    args.output[head * args.output_stride + dimension] = to_half(mass == 0 ? 0.0f : sum / mass);
  }
};
