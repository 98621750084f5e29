// A layer's experts set out before a prompt has chosen among them, and the unchosen are dropped on
// the way.
#pragma once
#include "segments.cuh"

// Makes room for those of a layer's experts that RAM has, without touching `kept_layer`.
template <int EXPERTS>
struct AdmitLayer : Kernel {
  struct Args {
    Cache cache;
    i64 kept_layer;
    i64 clock;
    const i64* sources;
    i64 parts;
  };
  static constexpr int THREADS = most(512, ceil_div(EXPERTS, 32) * 32);
  struct Shared {
    Ranked best[32];
    int counts[32];
    short missing[EXPERTS];
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  static DEVICE void run(const Args& args) {
    Shared& all = shared<Shared>();
    const Cache& cache = args.cache;
    const bool is_expert = threadIdx.x < EXPERTS;
    const bool resident = is_expert && cache.entry(threadIdx.x).slot >= 0;
    const bool missing = is_expert && !resident && args.sources[threadIdx.x * args.parts];
    const int hits = __syncthreads_count(resident);
    int count;
    const int place = block_prefix<THREADS>(missing, all.counts, count);
    if (missing) all.missing[place] = threadIdx.x;
    __syncthreads();
    const auto in_use = [&](const Slot& slot) {
      return slot.layer == cache.layer || slot.layer == args.kept_layer;
    };
    admit<THREADS>(cache, all.missing, count, (u32)args.clock * TICKS_PER_TOKEN, true, in_use,
                   all.best);
    if (threadIdx.x == 0) cache.counters->uses += hits + count, cache.counters->misses += count;
  }
};

// Carries out AdmitLayer's moves, on a stream of its own.
template <int WARPS, bool DEMOTES>
struct FetchLayer : Kernel {
  struct Args {
    const Moves* moves;
    Link link;
    Cut cut;
  };
  static constexpr int THREADS = 32 * WARPS;

  static DEVICE void run(const Args& args) {
    const int count = args.moves->count;
    for_each_segment<WARPS, DEMOTES>(
        args.moves, count, args.cut, [&](const Move& move, int, Segment segment) {
          // One lane's view, so that the warp stays together.
          if (__shfl_sync(ALL_LANES, load_fresh(move.is_dropped), 0)) return;
          u8* slot = reinterpret_cast<u8*>(move.slot);
          args.link.carry(segment.bytes, [&] {
            copy_segment(slot + segment.offset, segment.source, segment.bytes);
          });
        });
  }
};

// Drops the moves of experts that are not among `chosen`, and empties their slots, which may be
// half written. FetchLayer may still be running, so they get no new expert until it has ended.
struct DropUnchosen : Kernel {
  struct Args {
    Cache cache;
    const int* chosen;
    i64 count;
  };
  static constexpr int THREADS = 1024;  // MOST_EXPERTS in ops/moe/op.py
  struct Shared {
    bool is_chosen[THREADS];
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  static DEVICE void run(const Args& args) {
    bool* is_chosen = shared<Shared>().is_chosen;
    is_chosen[threadIdx.x] = false;
    __syncthreads();
    for (int i = threadIdx.x; i < args.count; i += THREADS)
      if (const int expert = args.chosen[i]; expert >= 0) is_chosen[expert] = true;
    __syncthreads();
    if ((int)threadIdx.x >= args.cache.moves->count) return;
    Move& move = args.cache.moves->moves[threadIdx.x];
    if (is_chosen[move.expert]) return;
    store_now(move.is_dropped, 1);
    Entry& entry = args.cache.entry(move.expert);
    args.cache.slots[entry.slot].layer = -1;
    entry.slot = -1;
  }
};
