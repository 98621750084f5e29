// Drawing tokens, as `adjusted_logits` and `draw_token` in backends/sampling.py define it.
//
// A step's graph runs `FindPeaks` and `DrawToken` on every row that is not `adjusted`. They run
// once more behind the graph for the others, when the host has their adjustments ready.
//
// Where top-p is the first filter, it may have to weigh the whole vocabulary several times, which
// takes one block 45 us each time. So those rows too are drawn behind the graph, after `TopP`.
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

// What the blocks of `TopP` add up. A row's masses, one for each slice, are kept apart.
constexpr int HISTOGRAMS = 3;
using Histograms = int[HISTOGRAMS][BINS];

struct SamplingArgs {
  const float* logits;
  const SamplingMetadata* draws;
  const Adjustment* adjustments;  // null in the graph
  float* adjusted;                // logits, in the adjustments' order
  Peak* peaks;                    // [row, slice]
  Histograms* histograms;
  float* masses;  // [row, slice]
  i64 passes;     // of `TopP` that have run
  int* tokens;    // in host memory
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
      for (int bin = blockIdx.x * THREADS + threadIdx.x; bin < HISTOGRAMS * BINS;
           bin += gridDim.x * THREADS)
        args.histograms[row][bin / BINS][bin % BINS] = 0;
#pragma unroll
      for (const float logit : logits)
        peak.mass += relative_mass(logit, from_sort_key(peak.best.key), draw.sharpness());
      peak.mass = block_sum<THREADS>(peak.mass, shared<Shared>().sums);
    }
    if (threadIdx.x == 0) args.peaks[row * gridDim.x + blockIdx.x] = peak;
  }
};

// The row, or the adjustment, that `blockIdx.y` names.
template <int VOCABULARY>
struct Drawing : Kernel {
  using Args = SamplingArgs;
  static constexpr int THREADS = 512;
  using Kept = Band<VOCABULARY, THREADS>;
  using Shared = typename Kept::Shared;
  static constexpr int SHARED_BYTES = sizeof(Shared);
  static constexpr float NEGLIGIBLE = -25.0f;  // the log of a relative mass that can never be drawn

  int row;
  SamplingMetadata draw;
  Peak slice;  // this thread's
  Ranked best;

  DEVICE explicit Drawing(const Args& args)
      : row(args.adjustments ? args.adjustments[blockIdx.y].row : blockIdx.y),
        draw(args.draws[row]) {}

  DEVICE bool awaits_adjustment(const Args& args) const {
    return draw.adjusted && !args.adjustments;
  }

  // Every finite logit. False if the peak is not.
  DEVICE bool open(const Args& args, Kept& kept) {
    Shared& all = shared<Shared>();
    slice = {{0, ~0u}, 0};
    if (threadIdx.x < Kept::SLICES)
      slice = args.peaks[row * Kept::SLICES + threadIdx.x], all.peaks[threadIdx.x] = slice.best.key;
    best = block_best<THREADS>(slice.best, all.best);
    const float* logits = args.adjustments ? args.adjusted : args.logits;
    kept = {logits + (i64)blockIdx.y * VOCABULARY, from_sort_key(best.key), draw.sharpness(),
            sort_key(-3e38f), best.key};
    return fabsf(kept.peak) != infinity();
  }

  DEVICE void drop_negligible(Kept& kept) const {
    kept.raise(kept.peak + NEGLIGIBLE * draw.temperature * fmaxf(draw.last_temperature, 1));
  }

  DEVICE void apply_last_temperature(Kept& kept) const {
    if (draw.last_temperature == 1) return;
    kept.peak = from_sort_key(kept.ceiling);
    kept.sharpness /= draw.last_temperature;
  }

  // As far as the histograms so far take it. Every block works that out for itself.
  DEVICE Search top_p_search(const Args& args, const Kept& kept) const {
    Search search{kept.floor, kept.ceiling, Kept::whole(draw.top_p)};
    for (int i = 0; i < least<int>(args.passes, HISTOGRAMS) && search.is_open(); ++i)
      search = kept.narrow(search, args.histograms[row][i]);
    return search;
  }
};

// One pass over a row, with a warp to each slice: a histogram, and in the end the slices' masses.
template <int VOCABULARY>
struct TopP : Drawing<VOCABULARY> {
  using Base = Drawing<VOCABULARY>;
  using Kept = typename Base::Kept;

  static DEVICE void run(const SamplingArgs& args) {
    await_inputs();
    Base own(args);
    Kept kept;
    if (!own.draw.starts_with_top_p() || own.awaits_adjustment(args) || !own.open(args, kept))
      return;
    kept.first = blockIdx.x * Kept::WARPS, kept.stride = gridDim.x * Kept::WARPS;
    own.drop_negligible(kept);
    const Search search = own.top_p_search(args, kept);
    if (args.passes == HISTOGRAMS) {
      kept.floor = search.low;
      if (own.draw.min_p > 0) kept.min_p(own.draw.min_p);
      own.apply_last_temperature(kept);
      kept.weigh_slices(args.masses + own.row * Kept::SLICES);
    } else if (search.is_open()) {
      const Peak peak = own.slice;
      const float mass = peak.mass > 0 ? peak.mass * kept.mass(from_sort_key(peak.best.key)) : 0;
      kept.template tally<true>(search, typename Kept::ByLogit{}, kept.by_mass(kept.sum(mass)));
      for (int bin = threadIdx.x; bin < BINS; bin += Base::THREADS)
        if (const int weight = shared<typename Base::Shared>().bins[bin])
          atomicAdd(&args.histograms[own.row][args.passes][bin], weight);
    }
  }
};

template <int VOCABULARY>
struct DrawToken : Drawing<VOCABULARY> {
  using Base = Drawing<VOCABULARY>;
  using Kept = typename Base::Kept;

  static DEVICE int draw_token(const SamplingArgs& args, Base& own) {
    const SamplingMetadata draw = own.draw;
    Kept kept;
    if (!own.open(args, kept)) return -1;
    if (draw.temperature == 0) return own.best.index;

    if (draw.top_n_sigma > 0) kept.top_n_sigma(draw.top_n_sigma);
    own.drop_negligible(kept);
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
    if (draw.starts_with_top_p()) kept.floor = own.top_p_search(args, kept).low;
    else if (draw.top_p < 1) kept.top_p(draw.top_p);
    if (draw.min_p > 0) kept.min_p(draw.min_p);
    if (draw.xtc_threshold < 1) kept.xtc(draw.xtc_threshold);
    own.apply_last_temperature(kept);
    float mass = 0;
    if (!draw.starts_with_top_p() || draw.xtc_threshold < 1) mass = kept.slice_mass();
    else if (threadIdx.x < Kept::SLICES) mass = args.masses[own.row * Kept::SLICES + threadIdx.x];
    return kept.pick(mass, draw.uniform);
  }

  static DEVICE void run(const SamplingArgs& args) {
    Base own(args);
    await_inputs();
    const bool after_top_p = own.draw.starts_with_top_p();
    if (args.passes && !args.adjustments && (!after_top_p || own.draw.adjusted)) return;
    const bool waits = own.awaits_adjustment(args) || (after_top_p && !args.passes);
    const int token = waits ? -1 : draw_token(args, own);
    if (threadIdx.x == 0) args.tokens[own.row] = token;
  }
};
