// What the router hands the matrix kernels.
#pragma once
#include "common.cuh"

// Some of one expert's tokens: `count` entries of the sorted assignments, from `first`.
struct alignas(16) WorkItem {
  i64 slot;
  int first;
  short expert;
  short count;
};

// Reads past the first-level cache, which may be stale in a kernel that started early.
DEVICE WorkItem load_item(const WorkItem* from) {
  const uint4 words = __ldcg(reinterpret_cast<const uint4*>(from));
  return {(i64)((u64)words.y << 32 | words.x), (int)words.z, (short)words.w,
          (short)(words.w >> 16)};
}

// One of a lone token's choices, announced before Route has ended. The kernel that adds up the
// results withdraws it. Many blocks watch it, so it has a cache line to itself.
struct alignas(128) Notice {
  static constexpr u64 NONE = 0, MISSING = ~0ull;
  u64 word;  // for a hit: the slot's address in units of 256 bytes, then 16 bits for the expert

  DEVICE void announce(i64 slot, int expert) {
    store_now(word, slot ? (u64)slot << 8 | expert : MISSING);
  }
  // NONE if it has not come after some milliseconds. Looks are counted, which needs no clock.
  DEVICE u64 await() const {
    u64 seen = load_fresh(word);
#pragma unroll 1
    for (int looks = 1 << 16; seen == NONE && looks; --looks) seen = load_fresh(word);
    return seen;
  }
  static DEVICE WorkItem item(u64 word, int choice) {
    return {(i64)(word >> 16 << 8), choice, (short)word, 1};
  }
};
