// Reading from the host: missing experts into their slots, and the results of the CPU's share.
#pragma once
#include "prefetch.cuh"

// A host that has not answered after this long never will; the step then fails instead of hanging.
constexpr u64 PATIENCE_NANOSECONDS = 120'000'000'000ull;

// Whether the host answered in time. Every thread of the block must call it.
DEVICE bool await_host(const u32* answered, u32 ticket, Counters* counters) {
  bool late = false;
  if (threadIdx.x == 0) {
    const u64 started = nanoseconds();
    while (!late && load_fresh(*answered) != ticket)
      late = load_fresh(counters->time_outs) || nanoseconds() - started > PATIENCE_NANOSECONDS;
    if (late) atomicAdd(&counters->time_outs, 1ull);
    __threadfence_system();
  }
  return __syncthreads_count(late) == 0;
}

// Waits until the host has the missing experts in RAM, and notes where. One block does it, because
// reads of one line of host memory take turns, at about a microsecond each.
template <int PARTS>
struct LocateExperts : Kernel {
  struct Args {
    const Moves* moves;
    const headrace::Mailbox* mailbox;
    i64 host_to_device;
    Counters* counters;
    i64* sources;
  };
  static constexpr int THREADS = 128;

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    await_inputs();
    const int count = args.moves->count;
    if (count == 0) return;
    const bool answered = await_host(&args.mailbox->fetched, args.moves->ticket, args.counters);
    for (int i = threadIdx.x; i < count * PARTS; i += THREADS) {
      const i64 address = answered ? __ldcv(&args.mailbox->addresses[i / PARTS][i % PARTS]) : 0;
      args.sources[args.moves->moves[i / PARTS].expert * PARTS + i % PARTS] =
          address ? address + args.host_to_device : 0;
    }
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
    Counters* counters;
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
        !await_host(&args.mailbox->assisted, args.moves->ticket, args.counters))
      return;
    for (int row = blockIdx.x; row < count; row += gridDim.x)
      for (int i = threadIdx.x; i < args.quads; i += THREADS)
        args.results[args.assisted[row] * args.quads + i] =
            __ldcv(args.host_results + row * args.quads + i);
  }
};
