// What comes before attention over latents (flash.py).
#pragma once
#include "heads.cuh"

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
      const float angle = rotary_angle(position, frequency);
      const float sine = own < other ? -__sinf(angle) : __sinf(angle);
      x[i] = (float)args.rope_gain * (from[own] * __cosf(angle) + from[other] * sine);
    }
  }

  template <int EACH>
  static DEVICE void append(const Args& args, const float (&x)[EACH], i64 page, int slot,
                            bool is_latent) {
    const i64 at = (page * PAGE_TOKENS + slot) * WIDTH + (is_latent ? 0 : RANK);
    float* const scale = args.page_scales + (2 * page + is_latent) * PAGE_TOKENS + slot;
    if constexpr (EIGHT_BIT) store_head(x, reinterpret_cast<signed char*>(args.pages) + at, scale);
    else store_head(x, reinterpret_cast<half*>(args.pages) + at);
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
      store_head(rotated, args.absorbed + query * WIDTH + RANK);
    } else if (head == HEADS) {
      rotate(args, args.compressed + token * WIDTH + RANK, row.position, rotated);
      append(args, rotated, page, slot, false);
    } else if (head == HEADS + 1) {
#pragma unroll
      for (int i = 0; i < RANK / 32; ++i)
        latent[i] = args.compressed[token * WIDTH + 32 * i + lane()];
      normalise_head(latent, args.norm, (float)args.epsilon);
      append(args, latent, page, slot, true);
    }
  }
};
