// Reading from the host: missing experts into their slots, and the results of the CPU's share.
#pragma once
#include "prefetch.cuh"

// Bounds the waits for the host; see watchdog.py. After one has timed out, so do the step's others.
struct Watchdog {
  // The flag is across the link, and reading it would delay a prompt answer.
  static constexpr i64 GRACE_NANOSECONDS = 1'000'000;

  u32* timed_out;
  i64 patience_nanoseconds;

  // Whether the host answered in time. Every thread of the block must call it.
  DEVICE bool await_host(const u32* answered, u32 ticket) const {
    bool late = false;
    if (threadIdx.x == 0) {
      const u64 started = nanoseconds();
      while (!late && load_fresh(*answered) != ticket) {
        const i64 waited = nanoseconds() - started;
        late =
            waited > patience_nanoseconds || (waited > GRACE_NANOSECONDS && load_fresh(*timed_out));
      }
      if (late) store_now(*timed_out, 1u);
      __threadfence_system();
    }
    return __syncthreads_count(late) == 0;
  }
};

// Waits until the host has the missing experts in RAM, and notes where. One block does it, because
// reads of one line of host memory take turns, at about a microsecond each.
template <int PARTS>
struct LocateExperts : Kernel {
  struct Args {
    const Moves* moves;
    const headrace::Mailbox* mailbox;
    Watchdog watchdog;
    i64* sources;
  };
  static constexpr int THREADS = 128;

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    await_inputs();
    const int count = args.moves->count;
    if (count == 0) return;
    const bool answered = args.watchdog.await_host(&args.mailbox->fetched, args.moves->ticket);
    for (int i = threadIdx.x; i < count * PARTS; i += THREADS)
      args.sources[args.moves->moves[i / PARTS].expert * PARTS + i % PARTS] =
          answered ? __ldcv(&args.mailbox->addresses[i / PARTS][i % PARTS]) : 0;
  }
};

// Carries out the moves.
struct Fetch : Kernel {
  struct Args {
    const Moves* moves;
    i64 first_entry;  // of this layer
    Staging staging;
    Link link;
    Cut cut;
  };
  static constexpr int WARPS = 4, THREADS = 32 * WARPS;

  static DEVICE void copy_experts(const Args& args, int count, u64 round) {
    for_each_segment<WARPS>(
        args.moves, count, args.cut, [&](Move move, int index, Segment segment) {
          u8* to = reinterpret_cast<u8*>(move.slot + segment.offset);
          if (const u8* staged =
                  args.staging.find(round, (int)(args.first_entry + move.expert), index)) {
            __threadfence();
            copy_segment(to, staged + segment.skew(), segment.bytes);
            if (lane() == 0) atomicAdd(&args.link.counters->foreseen_bytes, (u64)segment.bytes);
          } else if (segment.source) {
            args.link.carry(segment.bytes,
                            [&] { copy_segment(to, segment.source, segment.bytes); });
          }
        });
  }

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    await_inputs();
    const int count = args.moves->count;
    const u64 round = args.staging.round();
    if (count) {
      args.staging.close(round);
      copy_experts(args, count, round);
    }
    args.staging.open_next(round, count > 0);
  }
};

// Waits for the CPU's results and puts them where the GPU would have put its own.
struct CollectAssists : Kernel {
  struct Args {
    const Moves* moves;
    const headrace::Mailbox* mailbox;
    Watchdog watchdog;
    const int* assisted;
    const uint4* host_results;
    uint4* results;
    i64 quads;  // 16-byte pieces in a row
  };
  static constexpr int THREADS = 512;

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    await_inputs();
    const int count = args.moves->assist_count;
    if ((int)blockIdx.x >= count ||
        !args.watchdog.await_host(&args.mailbox->assisted, args.moves->ticket))
      return;
    for (int row = blockIdx.x; row < count; row += gridDim.x)
      for (int i = threadIdx.x; i < args.quads; i += THREADS)
        args.results[args.assisted[row] * args.quads + i] =
            __ldcv(args.host_results + row * args.quads + i);
  }
};
