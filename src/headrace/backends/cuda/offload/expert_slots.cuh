// The GPU's expert cache: which slot holds what, and which one a missing expert takes.
//
// Experts are evicted by decayed use count. A count is kept as its warmth, the time at which it
// will have decayed to one, so warmths compare without being brought up to date. Times are in
// ticks and may wrap around.
#pragma once
#include "common.cuh"

constexpr int HALF_LIFE = HALF_LIFE_TOKENS * TICKS_PER_TOKEN;

struct alignas(16) Slot {
  int layer;  // negative when empty
  int expert;
  u32 warmth;
  u32 capacity;  // in bytes; 0 while its memory is a prompt's or a KV page's
};

struct alignas(8) Entry {
  int slot;  // negative when not resident
  u32 warmth;
};

// An expert on its way into a slot. MOVE in residency.py has the same fields.
struct alignas(16) Move {
  i64 slot;  // its address
  int expert;
  int evicted;     // an entry of the cache, or negative
  i64 demoted_to;  // where in RAM the evicted expert goes, or 0
  int demoted_bytes;
  int is_dropped;
};

struct Moves {
  int count;
  u32 ticket;  // of the last request posted to the host
  int assist_count;
  float assist_credit;
  Move moves[1];
};

struct Counters {
  u64 uses, misses, moved_bytes, foreseen_bytes, assists;
};

struct Cache {
  Slot* slots;
  const i64* addresses;
  i64 slot_count;
  Entry* entries;  // [layer, expert]
  i64 experts;
  i64 layer;
  i64 expert_bytes;
  Moves* moves;
  Counters* counters;

  DEVICE Entry& entry(int expert) const { return entries[layer * experts + expert]; }
};

DEVICE float log_count(u32 warmth, u32 now) {
  return least((int)(warmth - now), 32 * HALF_LIFE) * (1.0f / HALF_LIFE);
}

DEVICE u32 add_heat(u32 warmth, u32 now, float heat) {
  const float count = exp2f(log_count(warmth, now)) + heat;
  return heat > 0 ? now + (u32)(int)rintf(log2f(count) * HALF_LIFE) : warmth;
}

// Reads past the first-level cache, which may be stale in a kernel that started early.
DEVICE Entry load_entry(const Entry* from) {
  const uint2 words = __ldcg(reinterpret_cast<const uint2*>(from));
  return {(int)words.x, words.y};
}

// Gives each of `count` missing experts the coldest slot that fits it and is not `in_use`, and
// lists the moves. During a prompt the layers it has passed go first, since it needs the others
// once more.
template <int THREADS, class InUse>
DEVICE void admit(const Cache& cache, const short* missing, int count, u32 now, bool in_prompt,
                  InUse in_use, Ranked* scratch) {
  // Of this thread's slots. Two are kept, because a search takes longer than all the rest.
  Ranked best{0, ~0u}, second = best;
  const auto search_below = [&](Ranked taken) {
#pragma unroll 8
    for (u32 i = threadIdx.x; i < cache.slot_count; i += THREADS) {
      const Slot slot = cache.slots[i];
      const u32 passed = !in_prompt || slot.layer < cache.layer ? 2 : slot.layer > cache.layer;
      const u32 age = (u32)most(-(1 << 28), least((int)(now - slot.warmth), 1 << 28)) + (1u << 29);
      // Among empty slots the smallest is best.
      const u32 key = slot.layer < 0 ? ~0u - slot.capacity / 16 : passed << 30 | age;
      if (slot.capacity < cache.expert_bytes || (slot.layer >= 0 && in_use(slot))) continue;
      if (key > taken.key || (key == taken.key && i <= taken.index)) continue;
      if (key > best.key) second = best, best = {key, i};
      else if (key > second.key) second = {key, i};
    }
  };
  if (count) search_below({~0u, 0});
  u32 victim = 0;  // thread i keeps that of missing[i]
  for (int i = 0; i < count; ++i) {
    const Ranked taken = block_best<THREADS>(best, scratch);
    if (threadIdx.x == i) victim = taken.index;
    if (taken.index != best.index) continue;
    best = second, second = {0, ~0u};
    if (best.key == 0 && i + 1 < count) search_below(taken);
  }
  if (threadIdx.x == 0) cache.moves->count = count;
  if (threadIdx.x < count) {
    const int expert = missing[threadIdx.x];
    const Slot old = cache.slots[victim];
    const u32 warmth = cache.entry(expert).warmth;
    const int evicted = old.layer < 0 ? -1 : old.layer * (int)cache.experts + old.expert;
    cache.moves->moves[threadIdx.x] = {cache.addresses[victim], expert, evicted};
    if (evicted >= 0) cache.entries[evicted].slot = -1;
    cache.entry(expert).slot = victim;
    cache.slots[victim] = {(int)cache.layer, expert, warmth, old.capacity};
  }
  __syncthreads();
}

// Gives a range of slots these capacities, or none, and empties those that this changes.
struct ResizeSlots : Kernel {
  struct Args {
    Cache cache;
    i64 first;
    i64 end;
    const u32* capacities;
  };
  static constexpr int THREADS = 256;

  static DEVICE void run(const Args& args) {
    for (i64 i = args.first + threadIdx.x; i < args.end; i += THREADS) {
      Slot& slot = args.cache.slots[i];
      const u32 capacity = args.capacities ? args.capacities[i] : 0;
      if (capacity == slot.capacity) continue;
      if (slot.layer >= 0)
        args.cache.entries[slot.layer * args.cache.experts + slot.expert].slot = -1;
      slot = {-1, 0, 0, capacity};
    }
  }
};
