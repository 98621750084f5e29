// Bringing the next layer's likely misses over the link while a step computes.
//
// A guess goes to a staging buffer, not a slot, so a wrong one evicts nothing. No kernel waits for
// it: Fetch takes the segments that have arrived from there, and the rest from the host. The time
// from one Fetch to the next is a round. A segment counts only in the round that it is stamped
// with.
#pragma once
#include "segments.cuh"

// As in prefetch.py. A staged segment keeps its source's alignment, so it needs more room.
constexpr int GUESSES = headrace::MAX_GUESSES, STAGED_BYTES = SEGMENT_BYTES + 128;

struct Rounds {
  u64 phase;     // twice the round, plus one once Fetch wants the link for itself
  u32 ended_at;  // the time of the last step to have run all its layers
  u32 blocks_done;
  int guesses[2][GUESSES];  // by the round's parity: entries of the cache, or negative
  int sure_guesses;         // of the latest, those that the router would choose
};

struct Staging {
  Rounds* rounds;  // null for no prefetch
  u8* segments;
  u64* stamps;
  i64 segments_each;

  DEVICE u64 round() const { return rounds ? load_fresh(rounds->phase) / 2 : 0; }
  DEVICE u8* segment(int guess, int index) const {
    return segments + (guess * segments_each + index) * STAGED_BYTES;
  }
  DEVICE volatile u64& stamp(int guess, int index) const {
    return stamps[guess * segments_each + index];
  }

  // Which of the round's guesses an entry is, or negative.
  DEVICE int guess_of(u64 round, int entry) const {
    if (!rounds) return -1;
    int guess = -1;
#pragma unroll
    for (int i = 0; i < GUESSES; ++i)
      if (rounds->guesses[round % 2][i] == entry) guess = i;
    return guess;
  }

  // Where this segment of an entry's expert has arrived, or null.
  DEVICE const u8* find(u64 round, int entry, int index) const {
    const int guess = guess_of(round, entry);
    return guess >= 0 && stamp(guess, index) == round ? segment(guess, index) : nullptr;
  }

  // How much of an entry's expert has yet to arrive. Its segments come roughly in order.
  DEVICE int eighths_left(int entry, int segments) const {
    const u64 now = round();
    const int guess = guess_of(now, entry);
    if (guess < 0) return 8;
    int left = 0;
#pragma unroll
    for (int i = 1; i <= 8; ++i) left += stamp(guess, ceil_div(i * segments, 8) - 1) != now;
    return left;
  }

  // Every thread of Fetch calls these two around its copying, if it has any to do.
  DEVICE void close(u64 round) const {
    if (rounds && blockIdx.x == 0 && threadIdx.x == 0) store_now(rounds->phase, 2 * round + 1);
  }
  DEVICE void open_next(u64 round, bool was_closed) const {
    if (!rounds) return;
    __syncthreads();
    if (threadIdx.x > 0) return;
    if (was_closed) __threadfence();
    if (was_closed ? atomicAdd(&rounds->blocks_done, 1u) + 1 < gridDim.x : blockIdx.x > 0) return;
    rounds->blocks_done = 0;
    store_now(rounds->phase, 2 * round + 2);
  }
};

// Runs beside a step's graph, on a stream of its own. Each segment of a buffer has one warp that
// writes it, so a warp that lags behind the rounds cannot spoil another's work. Reads from the host
// slow down whatever shares their multiprocessor, so the warps crowd into a few blocks.
template <bool IS_MAPPED>
struct StageGuesses : Kernel {
  struct Args {
    Staging staging;
    Link link;
    const Cut* cuts;  // by layer
    i64 experts;
    i64 clock;
    i64 patience_nanoseconds;  // for the next round; bounds the wait where streams take turns
  };
  static constexpr int WARPS = least(16, SHARED_LIMIT / STAGED_BYTES), THREADS = 32 * WARPS;
  static constexpr int SHARED_BYTES = IS_MAPPED * WARPS * STAGED_BYTES;

  // One lane's view, so that the warp stays together.
  static DEVICE bool agree(bool own) { return __shfl_sync(ALL_LANES, (int)own, 0); }

  // Through shared memory, which lets a multiprocessor keep more reads in flight than registers do.
  // But that way may be cached, and a RAM slot's bytes change.
  static DEVICE void copy(u8* to, const Segment& segment) {
    if (!IS_MAPPED) return copy_segment(to + segment.skew(), segment.source, segment.bytes);
    u8* held = shared_bytes + warp() * STAGED_BYTES;
    const int skew = segment.skew(), end = segment.bytes ? skew + segment.bytes : 0;
    for (int at = 16 * lane(); at < end; at += 512)
      copy_async(held + at, segment.source - skew + at);
    commit_copies();
    await_copies<0>();
    for (int at = 16 * lane(); at < end; at += 512)
      *reinterpret_cast<uint4*>(to + at) = *reinterpret_cast<const uint4*>(held + at);
  }

  static DEVICE void stage(const Args& args, u64 round) {
    const Staging& staging = args.staging;
    for (int guess = 0; guess < GUESSES; ++guess) {
      const int entry =
          __shfl_sync(ALL_LANES, load_fresh(staging.rounds->guesses[round % 2][guess]), 0);
      if (entry < 0) return;
      const Cut& cut = args.cuts[entry / (int)args.experts];
      const int segments = (int)cut.segments, expert = entry % (int)args.experts;
      for (int index = warp() * gridDim.x + blockIdx.x; index < segments;
           index += gridDim.x * WARPS) {
        const u64 phase = load_fresh(staging.rounds->phase);
        const Segment segment = cut.segment(expert, index);
        if (agree(phase != 2 * round)) return;
        if (!IS_MAPPED && agree(!segment.source)) break;  // it is on the disk
        args.link.carry(segment.bytes, [&] { copy(staging.segment(guess, index), segment); });
        __threadfence();
        __syncwarp();
        if (lane() == 0) staging.stamp(guess, index) = round;
      }
    }
  }

  static DEVICE void run(const Args& args) {
    const Rounds& rounds = *args.staging.rounds;
    const u32 now = (u32)args.clock * TICKS_PER_TOKEN;
    u64 staged = 0, idle_since = nanoseconds();
    while (agree((int)(load_fresh(rounds.ended_at) - now) < 0)) {
      if (const u64 round = __shfl_sync(ALL_LANES, args.staging.round(), 0); round != staged) {
        __threadfence();
        stage(args, staged = round);
        idle_since = nanoseconds();
      } else if (agree(nanoseconds() - idle_since >= (u64)args.patience_nanoseconds)) {
        return;
      }
    }
  }
};

// Tells StageGuesses that the step has no more layers, and leaves the next step nothing to stage.
struct EndRounds : Kernel {
  struct Args {
    Rounds* rounds;
    const int* clock;
  };
  static constexpr int THREADS = 32;

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    await_inputs();
    if (threadIdx.x > 0) return;
    args.rounds->phase |= 1;
    args.rounds->ended_at = (u32)*args.clock * TICKS_PER_TOKEN;
  }
};
