// Drawing a token, as `draw_token` in backends/sampling.py defines it.
#pragma once
#include "common.cuh"

constexpr int SLICE = 1024;

struct SamplingMetadata {
  float temperature, top_k, top_p, min_p, uniform;
};

struct SamplingArgs {
  const float* logits;
  Ranked* peaks;  // [row, slice]
  const SamplingMetadata* draws;
  int* tokens;  // in host memory
};

// The largest logit of each slice of the vocabulary, with NaN counted as infinite.
template <int VOCABULARY>
struct FindPeaks : Kernel {
  using Args = SamplingArgs;
  static constexpr int THREADS = 256;
  static constexpr int SHARED_BYTES = 32 * sizeof(Ranked);

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    await_inputs();
    Ranked best{0, ~0u};
#pragma unroll
    for (int i = 0; i < SLICE / THREADS; ++i) {
      const u32 id = blockIdx.x * SLICE + i * THREADS + threadIdx.x;
      if (id >= VOCABULARY) break;
      const float logit = args.logits[(i64)blockIdx.y * VOCABULARY + id];
      const u32 key = sort_key(logit == logit ? logit : infinity());
      if (key > best.key) best = {key, id};
    }
    best = block_best<THREADS>(best, &shared<Ranked>());
    if (threadIdx.x == 0) args.peaks[blockIdx.y * gridDim.x + blockIdx.x] = best;
  }
};

// Each filter is a floor on the logits, found by bisection. The peaks say which slices lie wholly
// below a floor, so with the usual top-k only a few of them are ever read.
template <int VOCABULARY>
struct DrawToken : Kernel {
  using Args = SamplingArgs;
  static constexpr int THREADS = 512;
  static constexpr int SLICES = ceil_div(VOCABULARY, SLICE);
  static constexpr float NEGLIGIBLE = -25.0f;  // the log of a relative mass that can never be drawn
  static_assert(SLICES <= THREADS, "a thread to each slice");
  struct Shared {
    Ranked best[32];
    float sums[32];
    int counts[32];
    u32 peaks[SLICES];
    int live[SLICES];
    float masses[SLICES];
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  // What a floor keeps, and the keys of the logits nearest to it on either side.
  struct Survey {
    float kept;
    u32 lowest_kept, highest_dropped;
  };

  struct Logits {
    const float* values;
    float peak, sharpness;
    int live;

    DEVICE float read(int id) const { return id < VOCABULARY ? values[id] : -infinity(); }
    DEVICE float mass(float logit, u32 floor) const {
      return __expf(((sort_key(logit) < floor ? -infinity() : logit) - peak) * sharpness);
    }

    // A warp takes whole slices, so that it has many loads in flight.
    template <bool BY_MASS>
    DEVICE Survey survey(u32 floor) const {
      Shared& all = shared<Shared>();
      Survey own{0, ~0u, 0};
      for (int i = warp(); i < live; i += THREADS / 32) {
        const int slice = all.live[i];
        if (all.peaks[slice] < floor) {
          own.highest_dropped = most(own.highest_dropped, all.peaks[slice]);
          continue;
        }
        float logits[SLICE / 32];
#pragma unroll
        for (int j = 0; j < SLICE / 32; ++j) logits[j] = read(slice * SLICE + 32 * j + lane());
#pragma unroll
        for (const float logit : logits) {
          const u32 key = sort_key(logit);
          own.kept += BY_MASS ? mass(logit, floor) : key >= floor;
          own.lowest_kept = least(own.lowest_kept, key < floor ? ~0u : key);
          own.highest_dropped = most(own.highest_dropped, key < floor ? key : 0);
        }
      }
      return {block_sum<THREADS>(own.kept, all.sums),
              ~block_best<THREADS>({~own.lowest_kept, 0}, all.best).key,
              block_best<THREADS>({own.highest_dropped, 0}, all.best).key};
    }

    // The highest floor that still leaves `wanted` in count or mass. The bounds jump to real
    // logits, so the passes depend on how many there are and not on their precision.
    template <bool BY_MASS>
    DEVICE u32 raise(u32 floor, float wanted) const {
      for (u32 ceiling = sort_key(peak); floor < ceiling;) {
        const u32 middle = sort_key(0.5f * from_sort_key(floor) + 0.5f * from_sort_key(ceiling));
        const Survey found = survey<BY_MASS>(least(most(middle, floor + 1), ceiling));
        if (found.kept >= wanted)
          floor = found.lowest_kept;
        else
          ceiling = found.highest_dropped;
      }
      return floor;
    }

    DEVICE int pick(u32 floor, float uniform) const {
      Shared& all = shared<Shared>();
      for (int i = warp(); i < live; i += THREADS / 32) {
        float sum = 0;
#pragma unroll
        for (int at = 0; at < SLICE; at += 32)
          sum += mass(read(all.live[i] * SLICE + at + lane()), floor);
        sum = lane_sum(sum);
        if (lane() == 0) all.masses[i] = sum;
      }
      __syncthreads();
      float rest = 0;
      for (int i = 0; i < live; ++i) rest += all.masses[i];
      rest *= uniform;
      // Rounding may leave `rest` beyond the end; the last token with any mass then gets it.
      int first = 0;
      float within = 0;
      for (int i = 0; i < live && rest >= 0; rest -= all.masses[i++])
        if (all.masses[i] > 0) first = all.live[i] * SLICE, within = rest;
      const auto mass_up_to = [&](int last) {
        float sum = 0;
        for (int at = threadIdx.x; at <= last; at += THREADS) sum += mass(read(first + at), floor);
        return block_sum<THREADS>(sum, all.sums);
      };
      const float whole = mass_up_to(SLICE - 1);
      int low = 0;
      for (int high = SLICE - 1; low < high;) {
        const int middle = (low + high) / 2;
        const float part = mass_up_to(middle);
        if (part > within || part == whole)
          high = middle;
        else
          low = middle + 1;
      }
      return first + low;
    }
  };

  // The k-th highest peak is at most the k-th highest logit.
  static DEVICE u32 kth_peak(u32 own, int k) {
    Shared& all = shared<Shared>();
    int at_least_own = 0;
    for (int i = 0; i < SLICES; ++i) at_least_own += all.peaks[i] >= own;
    return block_best<THREADS>({at_least_own >= k ? own : 0, 0}, all.best).key;
  }

  static DEVICE int draw(const Args& args) {
    Shared& all = shared<Shared>();
    const SamplingMetadata draw = args.draws[blockIdx.x];
    const Ranked own =
        threadIdx.x < SLICES ? args.peaks[blockIdx.x * SLICES + threadIdx.x] : Ranked{0, ~0u};
    if (threadIdx.x < SLICES) all.peaks[threadIdx.x] = own.key;
    const Ranked best = block_best<THREADS>(own, all.best);
    const float peak = from_sort_key(best.key);
    if (fabsf(peak) == infinity()) return -1;
    if (draw.temperature == 0) return best.index;

    Logits logits{args.logits + (i64)blockIdx.x * VOCABULARY, peak,
                  fminf(1 / draw.temperature, 1e30f)};
    const bool by_rank = draw.top_k > 0 && draw.top_k < VOCABULARY;
    u32 floor = sort_key(fmaxf(peak + NEGLIGIBLE * draw.temperature, -3e38f));
    if (by_rank && draw.top_k <= SLICES) floor = most(floor, kth_peak(own.key, (int)draw.top_k));
    const int place = block_prefix<THREADS>(own.key >= floor, all.counts, logits.live);
    if (own.key >= floor) all.live[place] = threadIdx.x;
    __syncthreads();
    if (by_rank) floor = logits.template raise<false>(floor, draw.top_k);
    if (draw.top_p < 1)
      floor =
          logits.template raise<true>(floor, draw.top_p * logits.template survey<true>(floor).kept);
    if (draw.min_p > 0) floor = most(floor, sort_key(peak + draw.temperature * logf(draw.min_p)));
    return logits.pick(floor, draw.uniform);
  }

  static DEVICE void run(const Args& args) {
    await_inputs();
    const int token = draw(args);
    if (threadIdx.x == 0) args.tokens[blockIdx.x] = token;
  }
};
