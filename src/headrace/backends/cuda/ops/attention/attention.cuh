// What comes before and after flash attention (flash.py).
#pragma once
#include "heads.cuh"

// Normalises and rotates queries and keys, and appends keys and values to their page. A warp takes
// one head of one token. A page is [keys or values, head, token, DIM]. Where an earlier layer
// fills the pages, KV_HEADS is 0. The last two are RoPE's `sections`.
template <int HEADS, int KV_HEADS, int DIM, int PAIRS, bool INTERLEAVED, bool GATED, bool EIGHT_BIT,
          bool RING, bool NORMALISES_VALUES, int DOWN_PAIRS = 0, int ACROSS_PAIRS = 0>
struct PrepareAttention : Kernel {
  struct Args {
    const float* projected;
    const float* query_norm;  // null for none
    const float* key_norm;
    double epsilon;
    const float* frequencies;
    double rope_gain;
    half* queries;
    const Row* rows;
    const int* page_table;
    u8* pages;
    float* page_scales;
    i64 ring_pages;
    i64 slot_pages;  // from one state slot's ring to the next
  };
  static constexpr int WARPS = 4;
  static constexpr int THREADS = 32 * WARPS;
  static constexpr int SHARED_BYTES = WARPS * DIM * sizeof(float);
  static constexpr int EACH = DIM / 32;
  static constexpr int QUERY_STRIDE = GATED ? 2 * DIM : DIM;
  static constexpr int WIDTH = HEADS * QUERY_STRIDE + 2 * KV_HEADS * DIM;

  static DEVICE void rotate(float (&x)[EACH], const float* frequencies, float gain, int first_axis,
                            int down = 0, int across = 0) {
    float* head = &shared<float>() + warp() * DIM;
#pragma unroll
    for (int i = 0; i < EACH; ++i) head[32 * i + lane()] = x[i];
    __syncwarp();
    for (int pair = lane(); pair < PAIRS; pair += 32) {
      int position = first_axis;
      if (DOWN_PAIRS && pair % 3 == 1 && pair / 3 < DOWN_PAIRS) position += down;
      if (ACROSS_PAIRS && pair % 3 == 2 && pair / 3 < ACROSS_PAIRS) position += across;
      const float angle = rotary_angle(position, frequencies[pair]);
      const float cosine = gain * __cosf(angle), sine = gain * __sinf(angle);
      const int first = INTERLEAVED ? 2 * pair : pair, second = first + (INTERLEAVED ? 1 : PAIRS);
      const float a = head[first], b = head[second];
      head[first] = a * cosine - b * sine;
      head[second] = b * cosine + a * sine;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < EACH; ++i) x[i] = head[32 * i + lane()];
  }

  static DEVICE int page_of(const Args& args, const Row& row) {
    const int page = row.position / PAGE_TOKENS;
    if constexpr (RING) return row.state * (int)args.slot_pages + page % (int)args.ring_pages;
    return args.page_table[row.first_page + page];
  }

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    const i64 token = blockIdx.x;
    const int head = blockIdx.y * WARPS + warp(), kv_head = head - HEADS;
    const Row row = args.rows[token];
    const int page = row.position < 0 ? 0 : page_of(args, row);
    await_inputs();
    if (row.position < 0 || kv_head >= 2 * KV_HEADS) return;

    const float* from =
        args.projected + token * WIDTH + least(head, HEADS) * QUERY_STRIDE + most(kv_head, 0) * DIM;
    float x[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i) x[i] = from[32 * i + lane()];
    if (kv_head < KV_HEADS) {
      if (const float* norm = kv_head < 0 ? args.query_norm : args.key_norm)
        normalise_head(x, norm, (float)args.epsilon);
      const int lag = DOWN_PAIRS || ACROSS_PAIRS ? row.lag : 0;
      rotate(x, args.frequencies, (float)args.rope_gain, row.position - lag, row.down, row.across);
    } else if constexpr (NORMALISES_VALUES) {
      normalise_head<false>(x, nullptr, (float)args.epsilon);
    }
    const i64 entry =
        ((i64)page * 2 * KV_HEADS + kv_head) * PAGE_TOKENS + row.position % PAGE_TOKENS;
    if (kv_head < 0) store_head(x, args.queries + (token * HEADS + head) * DIM);
    else if (EIGHT_BIT)
      store_head(x, reinterpret_cast<signed char*>(args.pages) + entry * DIM,
                 args.page_scales + entry);
    else store_head(x, reinterpret_cast<half*>(args.pages) + entry * DIM);
  }
};

// Merges the splits of one head of one token, and applies its gate. A block takes 32 dimensions.
template <int HEADS, int DIM, int MOST_SPLITS, int GATE_STRIDE>
struct MergeAttention : Kernel {
  struct Args {
    const float* partial;     // [token, head, split, DIM], each split normalised by itself
    const float* log_masses;  // [token, head, split], base 2; minus infinity for an empty split
    i64 splits;
    const float* projected;
    half* output;
    i64 output_stride;  // from head to head
  };
  static constexpr int WARPS = least(MOST_SPLITS, 8);
  static constexpr int THREADS = 32 * WARPS;
  static constexpr int EACH = MOST_SPLITS / WARPS;
  struct Shared {
    float sums[WARPS][32], masses[WARPS], peaks[WARPS];
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    await_inputs();
    const i64 head = blockIdx.x;
    const int dimension = blockIdx.y * 32 + lane();
    float gate = 1;
    if constexpr (GATE_STRIDE > 0)
      gate = sigmoid(
          args.projected[head / HEADS * GATE_STRIDE + (head % HEADS * 2 + 1) * DIM + dimension]);
    float logs[EACH], values[EACH], peak = -1e30f;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const int own = i * WARPS + warp();
      const i64 split = head * args.splits + own;
      logs[i] = own < args.splits ? args.log_masses[split] : -infinity();
      values[i] = own < args.splits ? args.partial[split * DIM + dimension] : 0;
      peak = fmaxf(peak, logs[i]);
    }
    float sum = 0, mass = 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      if (logs[i] == -infinity()) continue;  // its values were never written
      sum += exp2f(logs[i] - peak) * values[i];
      mass += exp2f(logs[i] - peak);
    }
    Shared& all = shared<Shared>();
    all.sums[warp()][lane()] = sum;
    if (lane() == 0) all.masses[warp()] = mass, all.peaks[warp()] = peak;
    __syncthreads();
    if (warp() > 0) return;
    for (int w = 0; w < WARPS; ++w) peak = fmaxf(peak, all.peaks[w]);
    sum = mass = 0;
    for (int w = 0; w < WARPS; ++w) {
      sum += exp2f(all.peaks[w] - peak) * all.sums[w][lane()];
      mass += exp2f(all.peaks[w] - peak) * all.masses[w];
    }
    args.output[head * args.output_stride + dimension] =
        to_half(mass == 0 ? 0.0f : gate * sum / mass);
  }
};
