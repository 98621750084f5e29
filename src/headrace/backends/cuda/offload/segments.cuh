// An expert crosses the link in segments, and a warp copies one segment at a time.
#pragma once
#include "expert_slots.cuh"
#include "mailbox.h"

constexpr int READS_IN_FLIGHT = 8;
constexpr int SEGMENT_BYTES = 32 * READS_IN_FLIGHT * 16;  // as in slot_layout.py

struct Segment {
  const u8* source;  // null after a failed read
  i64 offset;        // in the slot
  int bytes;

  DEVICE int skew() const { return (int)((u64)source & 15); }
};

// How one layer's experts are cut; `cut_of` in slot_layout.py fills it.
struct Cut {
  const i64* sources;  // [expert, part]
  i64 part_count;
  i64 segments;
  struct {
    i64 first_segment;
    i64 offset;
    i64 bytes;
  } parts[headrace::MAX_PARTS];

  // Segments end on the source's 128-byte lines, so that no line crosses the link twice.
  DEVICE Segment segment(int expert, int index) const {
    int p = 0;
#pragma unroll
    for (int i = 1; i < headrace::MAX_PARTS; ++i) p += index >= (int)parts[i].first_segment;
    const i64 source = load_fresh(sources[expert * part_count + p]);
    const int end = (index - (int)parts[p].first_segment + 1) * SEGMENT_BYTES - (int)(source & 112),
              begin = most(0, end - SEGMENT_BYTES);
    return {source ? reinterpret_cast<const u8*>(source) + begin : nullptr, parts[p].offset + begin,
            most(0, least(end, (int)parts[p].bytes) - begin)};
  }
};

template <class Unit>
DEVICE void copy_units(u8* to, const u8* from, int bytes) {
  const int units = bytes / (int)sizeof(Unit);
  for (int first = lane(); first < units; first += 32 * READS_IN_FLIGHT) {
    Unit held[READS_IN_FLIGHT];
#pragma unroll
    for (int i = 0, at = first; i < READS_IN_FLIGHT; ++i, at += 32)
      if (at < units) held[i] = __ldcv(reinterpret_cast<const Unit*>(from) + at);
#pragma unroll
    for (int i = 0, at = first; i < READS_IN_FLIGHT; ++i, at += 32)
      if (at < units) reinterpret_cast<Unit*>(to)[at] = held[i];
  }
}

// Files align their tensors as they please, so the widest unit that fits is used.
DEVICE void copy_segment(u8* to, const u8* from, int bytes) {
  const int skew = (int)((u64)from | bytes);
  if (skew % 16 == 0) copy_units<uint4>(to, from, bytes);
  else if (skew % 4 == 0) copy_units<u32>(to, from, bytes);
  else copy_units<u8>(to, from, bytes);
}

// The warp saves what of the evicted expert lies in this range of the slot.
DEVICE void demote(const Move& move, i64 offset, int bytes) {
  bytes = least(bytes, move.demoted_bytes - (int)offset);
  if (bytes <= 0) return;
  copy_segment(reinterpret_cast<u8*>(move.demoted_to + offset),
               reinterpret_cast<const u8*>(move.slot + offset), bytes);
  __syncwarp();
}

// The ranges that no segment overwrites: the padding after each part, and a larger expert's end.
template <int WARPS>
DEVICE void demote_the_rest(const Move& move, const Cut& cut, int own) {
  int end = 0;
  for (int p = 0; p < (int)cut.part_count; ++p) {
    const int used = (int)(cut.parts[p].offset + cut.parts[p].bytes);
    end = ceil_div(used, headrace::PART_ALIGNMENT) * headrace::PART_ALIGNMENT;
    if (own == 0) demote(move, used, end - used);
  }
  for (int at = end + own * SEGMENT_BYTES; at < move.demoted_bytes;
       at += gridDim.x * WARPS * SEGMENT_BYTES)
    demote(move, at, SEGMENT_BYTES);
}

// Shares out the segments of the first `count` moves among a grid's warps. The link carries both
// ways at once, so demoting segment by segment takes little more time than fetching alone.
template <int WARPS, bool DEMOTES, class Copy>
DEVICE void for_each_segment(const Moves* moves, int count, const Cut& cut, Copy copy) {
  const int segments = (int)cut.segments, own = blockIdx.x * WARPS + warp();
  for (int i = own; i < count * segments; i += gridDim.x * WARPS) {
    const Move& move = moves->moves[i / segments];
    const Segment segment = cut.segment(move.expert, i % segments);
    if constexpr (DEMOTES) demote(move, segment.offset, segment.bytes);
    copy(move, i % segments, segment);
  }
  if constexpr (DEMOTES) {
    for (int i = 0; i < count; ++i) demote_the_rest<WARPS>(moves->moves[i], cut, own);
    __threadfence_system();
  }
}

// The block has filled in the rest of the request.
DEVICE void post(headrace::Mailbox& mailbox, Moves& moves, int layer, int clock, int fetches,
                 int assists) {
  if (threadIdx.x == 0) {
    mailbox.layer = layer, mailbox.clock = clock;
    mailbox.fetch_count = fetches, mailbox.assist_count = assists;
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  __threadfence_system();
  store_now(mailbox.posted, ++moves.ticket);
}

struct Link {
  Counters* counters;
  u64* busy_until;
  double nanoseconds_per_byte;  // above 0, imitates a slower link, on which segments queue

  // The warp calls `copy`, which reads so many bytes from the host.
  template <class Copy>
  DEVICE void carry(int bytes, Copy copy) const {
    u64 arrival = 0;
    if (nanoseconds_per_byte > 0 && lane() == 0) {
      const u64 duration = (u64)(bytes * nanoseconds_per_byte);
      atomicMax(busy_until, nanoseconds());
      arrival = atomicAdd(busy_until, duration) + duration;
    }
    __syncwarp();
    copy();
    if (lane() == 0) atomicAdd(&counters->moved_bytes, (u64)bytes);
    while (arrival && nanoseconds() < arrival) {
    }
    __syncwarp();
  }
};
