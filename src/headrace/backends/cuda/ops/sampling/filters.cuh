// The filters of `draw_token` in backends/sampling.py. Each narrows a band of logits.
#pragma once
#include "slices.cuh"

constexpr int BINS = 4096;

// A search for the highest rank from which on a band still weighs `wanted`. A histogram of the
// range leaves one of its bins, so three of them settle any.
struct Search {
  u32 low, high;
  int wanted;

  DEVICE bool is_open() const { return low < high; }
  DEVICE int shift() const {
    int shift = 0;
    while ((high - low) >> shift >= BINS) ++shift;
    return shift;
  }
};

// A block works on one row, or on every `stride`-th of its slices. Every thread calls every method,
// and holds the same values.
template <int VOCABULARY, int THREADS>
struct Band {
  static constexpr int SLICES = ceil_div(VOCABULARY, SLICE), WARPS = THREADS / 32;
  // Masses are summed as whole numbers, so that the order of the additions does not matter.
  static constexpr float WHOLE = 1 << 30;
  static_assert(SLICES <= THREADS, "a thread to each slice");
  static_assert(SLICE == 2 * THREADS, "a thread to each pair of a slice's tokens");
  struct Shared {
    Ranked best[32];
    float sums[32];
    int counts[32];
    u32 peaks[SLICES];
    float masses[SLICES];
    union {
      int bins[BINS];
      Ranked few[2][THREADS];
    };
    int gathered, chosen, before;
    float fraction;
  };

  const float* logits;
  float peak, sharpness;
  u32 floor, ceiling;             // sort keys
  int first = 0, stride = WARPS;  // the first warp's slices

  DEVICE bool holds(float logit) const {
    return sort_key(logit) >= floor && sort_key(logit) <= ceiling;
  }
  DEVICE float mass(float logit) const { return __expf((logit - peak) * sharpness); }
  DEVICE float held_mass(float logit) const { return holds(logit) ? mass(logit) : 0.0f; }
  DEVICE float sum(float x) const { return block_sum<THREADS>(x, shared<Shared>().sums); }
  DEVICE u32 highest(u32 key) const {
    return block_best<THREADS>({key, 0}, shared<Shared>().best).key;
  }

  // Calls `see(logit, id)` for each token of the band, in the slices that reach `lowest`.
  template <class See>
  DEVICE void visit(u32 lowest, See see) const {
    for (int slice = first + warp(); slice < SLICES; slice += stride) {
      if (shared<Shared>().peaks[slice] < lowest) continue;
      SliceLogits values;
      read_slice<VOCABULARY>(logits, slice, values);
#pragma unroll
      for (int j = 0; j < SLICE / 32; ++j)
        if (holds(values[j])) see(values[j], id_in(slice, j));
    }
  }

  DEVICE void weigh_slices(float* masses) const {
    for (int slice = first + warp(); slice < SLICES; slice += stride) {
      float own = 0;
      if (shared<Shared>().peaks[slice] >= floor) {
        SliceLogits values;
        read_slice<VOCABULARY>(logits, slice, values);
#pragma unroll
        for (const float logit : values) own += held_mass(logit);
        own = lane_sum(own);
      }
      if (lane() == 0) masses[slice] = own;
    }
  }

  // The band's mass in this thread's slice.
  DEVICE float slice_mass() const {
    Shared& all = shared<Shared>();
    weigh_slices(all.masses);
    __syncthreads();
    return threadIdx.x < SLICES ? all.masses[threadIdx.x] : 0.0f;
  }

  // Fills the shared bins, from the highest rank down.
  template <bool BY_LOGIT, class Rank, class Weigh>
  DEVICE void tally(Search search, Rank rank_of, Weigh weigh) const {
    Shared& all = shared<Shared>();
    const int shift = search.shift();
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS) all.bins[bin] = 0;
    __syncthreads();
    visit(BY_LOGIT ? search.low : floor, [&](float logit, int) {
      const u32 below = search.high - rank_of(logit);
      if (below > search.high - search.low) return;
      if (const int weight = weigh(logit)) atomicAdd(&all.bins[below >> shift], weight);
    });
    __syncthreads();
  }

  // Keeps the bin in which the weight reaches what is wanted, or else only the lowest rank.
  DEVICE Search narrow(Search search, const int* bins) const {
    Shared& all = shared<Shared>();
    constexpr int OWN_BINS = BINS / THREADS;
    const int shift = search.shift(), wanted = search.wanted;
    int bin = threadIdx.x * OWN_BINS, own = 0, total;
    for (int i = 0; i < OWN_BINS; ++i) own += bins[bin + i];
    int before = block_prefix<THREADS>(own, all.counts, total);
    if (total < wanted) return {search.low, search.low, wanted};
    if (before < wanted && wanted <= before + own) {
      while (before + bins[bin] < wanted) before += bins[bin++];
      all.chosen = bin, all.before = before;
    }
    __syncthreads();
    const u32 high = search.high - ((u32)all.chosen << shift);
    return {high - least(high - search.low, (1u << shift) - 1), high, wanted - all.before};
  }

  template <bool BY_LOGIT, class Rank, class Weigh>
  DEVICE u32 select(Search search, Rank rank_of, Weigh weigh) const {
    while (search.is_open()) {
      tally<BY_LOGIT>(search, rank_of, weigh);
      search = narrow(search, shared<Shared>().bins);
    }
    return search.low;
  }

  // For searches by mass, of which the band has `total`.
  static DEVICE int whole(float share) { return most(1, (int)(share * WHOLE)); }
  struct ByMass {
    float peak, sharpness, scale;
    DEVICE int operator()(float logit) const {
      return (int)(__expf((logit - peak) * sharpness) * scale + 0.5f);
    }
  };
  DEVICE ByMass by_mass(float total) const { return {peak, sharpness, WHOLE / total}; }
  struct ByLogit {
    DEVICE u32 operator()(float logit) const { return sort_key(logit); }
  };

  // The keys of the lowest and the highest logit that pass. If none does, they are out of order.
  template <class Passes>
  DEVICE uint2 extremes(Passes passes) const {
    u32 low = ~0u, high = 0;
    visit(floor, [&](float logit, int) {
      if (passes(logit)) low = least(low, sort_key(logit)), high = most(high, sort_key(logit));
    });
    return {~highest(~low), highest(high)};
  }

  DEVICE void raise(float logit) {
    floor = most(floor, least(ceiling, sort_key(fmaxf(logit, -3e38f))));
  }

  DEVICE void top_n_sigma(float n) {
    float count = 0, first = 0, second = 0;
    visit(floor, [&](float logit, int) {
      count += 1, first += logit - peak, second += (logit - peak) * (logit - peak);
    });
    count = sum(count), first = sum(first) / count, second = sum(second) / count;
    if (second < infinity()) raise(peak - n * sqrtf(fmaxf(second - first * first, 0)));
  }

  // The k-th highest peak is at most the k-th highest logit.
  DEVICE void raise_to_kth_peak(int k) {
    const Shared& all = shared<Shared>();
    const u32 own = threadIdx.x < SLICES ? all.peaks[threadIdx.x] : 0;
    int at_least_own = 0;
    if (own >= floor)
      for (int i = 0; i < SLICES; ++i) at_least_own += all.peaks[i] >= own;
    floor = most(floor, highest(at_least_own >= k ? own : 0));
  }

  DEVICE void top_k(int k) {
    floor = select<true>({floor, ceiling, k}, ByLogit{}, [](float) { return 1; });
  }

  DEVICE void typical_p(float p) {
    float total = 0, mean = 0;
    visit(floor, [&](float logit, int) {
      total += mass(logit), mean += mass(logit) * (peak - logit) * sharpness;
    });
    total = sum(total), mean = sum(mean) / total;
    const auto rank_of = [&](float logit) {
      return ~__float_as_uint(fabsf(fmaf(peak - logit, sharpness, -mean)));
    };
    const u32 lowest = select<false>({1u << 31, ~0u, whole(p)}, rank_of, by_mass(total));
    const uint2 kept = extremes([&](float logit) { return rank_of(logit) >= lowest; });
    floor = kept.x, ceiling = kept.y;
  }

  DEVICE void top_p(float p) {
    floor = select<true>({floor, ceiling, whole(p)}, ByLogit{}, by_mass(sum(slice_mass())));
  }

  DEVICE void min_p(float p) { raise(from_sort_key(ceiling) + logf(p) / sharpness); }

  DEVICE void xtc(float threshold) {
    const float likely = threshold * sum(slice_mass());
    ceiling = least(ceiling, extremes([&](float logit) { return mass(logit) >= likely; }).x);
  }

  // The thread in whose mass `uniform` falls. It then becomes the place within that mass.
  DEVICE int choose(float own, float& uniform) const {
    Shared& all = shared<Shared>();
    const int weight = (int)(own / sum(own) * WHOLE);
    int total;
    const int before = block_prefix<THREADS>(weight, all.counts, total);
    const int target = least((int)(uniform * total), total - 1);
    if (before <= target && target < before + weight)
      all.chosen = threadIdx.x, all.fraction = (float)(target - before) / weight;
    __syncthreads();
    uniform = all.fraction;
    return all.chosen;
  }

  DEVICE int pick(float own_slice_mass, float uniform) const {
    const int start = choose(own_slice_mass, uniform) * SLICE;
    const auto at = [&](int id) { return held_mass(read_logit<VOCABULARY>(logits, id)); };
    const int own = start + 2 * threadIdx.x;
    const int pair = start + 2 * choose(at(own) + at(own + 1), uniform);
    return pair + (at(pair + 1) > 0 && uniform * (at(pair) + at(pair + 1)) >= at(pair));
  }

  // Top-k, top-p and the draw with a thread to each token, or -1 if the band has too many.
  DEVICE int pick_among_few(int k, float p, float least_mass, float uniform) const {
    Shared& all = shared<Shared>();
    Ranked *found = all.few[0], *by_id = all.few[1];
    if (threadIdx.x == 0) all.gathered = 0;
    __syncthreads();
    visit(floor, [&](float logit, int id) {
      const int place = atomicAdd(&all.gathered, 1);
      if (place < THREADS) found[place] = {sort_key(logit), (u32)id};
    });
    __syncthreads();
    const int count = all.gathered;
    if (count > THREADS) return -1;
    const bool has_token = (int)threadIdx.x < count;
    if (has_token) {
      const Ranked own = found[threadIdx.x];
      int higher = 0, place = 0;
      for (int i = 0; i < count; ++i)
        higher += found[i].key > own.key, place += found[i].index < own.index;
      by_id[place] = {higher < k ? own.key : 0, own.index};
    }
    __syncthreads();
    const u32 key = has_token ? by_id[threadIdx.x].key : 0;
    const float own = key ? mass(from_sort_key(key)) : 0.0f;
    float above = 0;
    if (key)
      for (int i = 0; i < count; ++i)
        if (by_id[i].key > key) above += mass(from_sort_key(by_id[i].key));
    const float wanted = p * sum(own);
    const bool kept = own >= least_mass && (p >= 1 || above == 0 || above < wanted);
    return by_id[choose(kept ? own : 0.0f, uniform)].index;
  }
};
