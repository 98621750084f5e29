// Drawing tokens, as `adjusted_logits` and `draw_token` in backends/sampling.py define it.
//
// A step's graph runs both kernels on every row that is not `adjusted`. They run once more behind
// the graph for the others, when the host has their adjustments ready.
#pragma once
#include "filters.cuh"

struct SamplingMetadata {
  float temperature, top_k, top_p, min_p, uniform, top_n_sigma, typical_p, xtc_threshold;
  float last_temperature, adjusted;

  DEVICE float sharpness() const { return fminf(1 / temperature, 1e30f); }
  DEVICE bool starts_with_top_p() const {
    return temperature > 0 && top_p < 1 && top_k == 0 && top_n_sigma == 0 && typical_p >= 1;
  }
};

struct Edit {
  int id;
  float penalty, offset;
};

// Places are counted in words from the first adjustment.
struct Adjustment {
  int row, edits_at, edits, mask_at;
  int mask_words;  // negative for no mask
};

struct Peak {
  Ranked best;
  float mass;  // of the slice beside its peak's, for a draw that starts with top-p
};

struct SamplingArgs {
  const float* logits;
  const SamplingMetadata* draws;
  const Adjustment* adjustments;  // null in the graph
  float* adjusted;                // logits, in the adjustments' order
  Peak* peaks;                    // [row, slice]
  int* tokens;                    // in host memory
};

// A block to each slice of each row, or with ADJUSTS of each adjustment.
template <int VOCABULARY, bool ADJUSTS>
struct FindPeaks : Kernel {
  using Args = SamplingArgs;
  static constexpr int THREADS = 256, OWN = SLICE / THREADS;
  struct Shared {
    Ranked best[32];
    float sums[32];
    float logits[ADJUSTS ? SLICE : 1];
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  static DEVICE int id_of(int i) { return blockIdx.x * SLICE + i * THREADS + threadIdx.x; }

  static DEVICE void adjust(const Args& args, float (&logits)[OWN]) {
    const Adjustment adjustment = args.adjustments[blockIdx.y];
    const u32* words = reinterpret_cast<const u32*>(args.adjustments);
    const Edit* edits = reinterpret_cast<const Edit*>(words + adjustment.edits_at);
    float* slice = shared<Shared>().logits;
#pragma unroll
    for (int i = 0; i < OWN; ++i) slice[id_of(i) % SLICE] = logits[i];
    __syncthreads();
    for (int i = threadIdx.x; i < adjustment.edits; i += THREADS) {
      if (edits[i].id / SLICE != blockIdx.x) continue;
      const Edit edit = edits[i];
      float& logit = slice[edit.id % SLICE];
      logit = (logit > 0 ? logit / edit.penalty : logit * edit.penalty) + edit.offset;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const int id = id_of(i);
      const u32 allowed = id / 32 < adjustment.mask_words ? words[adjustment.mask_at + id / 32]
                          : adjustment.mask_words < 0     ? ~0u
                                                          : 0u;
      logits[i] = slice[id % SLICE] + (allowed >> id % 32 & 1 ? 0.0f : -infinity());
      if (id < VOCABULARY) args.adjusted[(i64)blockIdx.y * VOCABULARY + id] = logits[i];
    }
  }

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    const int row = ADJUSTS ? args.adjustments[blockIdx.y].row : blockIdx.y;
    const SamplingMetadata draw = args.draws[row];
    await_inputs();
    float logits[OWN];
#pragma unroll
    for (int i = 0; i < OWN; ++i)
      logits[i] = read_logit<VOCABULARY>(args.logits + (i64)row * VOCABULARY, id_of(i));
    if constexpr (ADJUSTS) adjust(args, logits);
    else if (draw.adjusted) return;
    Peak peak{{0, ~0u}, 0};
#pragma unroll
    for (int i = 0; i < OWN; ++i)
      if (peak_key(logits[i]) > peak.best.key) peak.best = {peak_key(logits[i]), (u32)id_of(i)};
    peak.best = block_best<THREADS>(peak.best, shared<Shared>().best);
    if (draw.starts_with_top_p()) {
#pragma unroll
      for (const float logit : logits)
        peak.mass += relative_mass(logit, from_sort_key(peak.best.key), draw.sharpness());
      peak.mass = block_sum<THREADS>(peak.mass, shared<Shared>().sums);
    }
    if (threadIdx.x == 0) args.peaks[row * gridDim.x + blockIdx.x] = peak;
  }
};

// A block to each row, or to each adjustment.
template <int VOCABULARY>
struct DrawToken : Kernel {
  using Args = SamplingArgs;
  static constexpr int THREADS = 512;
  using Kept = Band<VOCABULARY, THREADS>;
  using Shared = typename Kept::Shared;
  static constexpr int SHARED_BYTES = sizeof(Shared);
  static constexpr float NEGLIGIBLE = -25.0f;  // the log of a relative mass that can never be drawn

  static DEVICE int draw_token(const float* logits, const Peak* peaks, SamplingMetadata draw) {
    Shared& all = shared<Shared>();
    Peak own{{0, ~0u}, 0};
    if (threadIdx.x < Kept::SLICES) own = peaks[threadIdx.x], all.peaks[threadIdx.x] = own.best.key;
    const Ranked best = block_best<THREADS>(own.best, all.best);
    const float peak = from_sort_key(best.key);
    if (fabsf(peak) == infinity()) return -1;
    if (draw.temperature == 0) return best.index;

    Kept kept{logits, peak, draw.sharpness(), sort_key(-3e38f), best.key};
    if (draw.top_n_sigma > 0) kept.top_n_sigma(draw.top_n_sigma);
    kept.raise(peak + NEGLIGIBLE * draw.temperature * fmaxf(draw.last_temperature, 1));
    if (draw.top_k > 0 && draw.top_k < VOCABULARY) {
      const int k = (int)draw.top_k;
      kept.raise_to_kth_peak(k);
      if (draw.typical_p >= 1 && draw.xtc_threshold >= 1 && draw.last_temperature == 1 &&
          k <= Kept::SLICES) {
        const int token = kept.pick_among_few(k, draw.top_p, draw.min_p, draw.uniform);
        if (token >= 0) return token;
      }
      kept.top_k(k);
    }
    if (draw.typical_p < 1) kept.typical_p(draw.typical_p);
    if (draw.top_p < 1) {
      float mass = 0;
      if (!draw.starts_with_top_p()) mass = kept.slice_mass();
      else if (own.mass > 0) mass = own.mass * kept.mass(from_sort_key(own.best.key));
      kept.top_p(draw.top_p, kept.sum(mass));
    }
    if (draw.min_p > 0) kept.min_p(draw.min_p);
    if (draw.xtc_threshold < 1) kept.xtc(draw.xtc_threshold);
    if (draw.last_temperature != 1) {
      kept.peak = from_sort_key(kept.ceiling);
      kept.sharpness /= draw.last_temperature;
    }
    return kept.pick(draw.uniform);
  }

  static DEVICE void run(const Args& args) {
    const int row = args.adjustments ? args.adjustments[blockIdx.x].row : blockIdx.x;
    const SamplingMetadata draw = args.draws[row];
    await_inputs();
    const float* logits = args.adjustments ? args.adjusted : args.logits;
    int token = -1;
    if (args.adjustments || !draw.adjusted)
      token =
          draw_token(logits + (i64)blockIdx.x * VOCABULARY, args.peaks + row * Kept::SLICES, draw);
    if (threadIdx.x == 0) args.tokens[row] = token;
  }
};
