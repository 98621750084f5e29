// Reading from the host: missing experts into their slots, and the results of the CPU's share.
#pragma once
#include "outliers.cuh"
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
      while (!late && load_acquire(*answered) != ticket) {
        const i64 waited = nanoseconds() - started;
        late =
            waited > patience_nanoseconds || (waited > GRACE_NANOSECONDS && load_fresh(*timed_out));
      }
      if (late) store_now(*timed_out, 1u);
    }
    return __syncthreads_count(late) == 0;
  }
};

// Tells the host of Route's misses, evictions and guesses. Then waits until it has the missing
// experts in RAM, and notes where. One block does it, because reads of one line of host memory take
// turns, at about a microsecond each.
struct LocateExperts : Kernel {
  struct Args {
    Cache cache;
    headrace::Mailbox* mailbox;
    i64 layer;  // as the host numbers it
    const int* clock;
    i64 in_prompt;
    Watchdog watchdog;
    Staging staging;
    struct {
      i64* sources;
      i64 parts;
    } own, next;
  };
  static constexpr int THREADS = 128;

  // As an expert of the next layer, or negative.
  static DEVICE int guess(const Args& args, int index) {
    const Staging& staging = args.staging;
    if (!staging.rounds) return -1;
    const int entry = load_fresh(staging.rounds->guesses[(staging.round() + 1) % 2][index]);
    return entry < 0 ? -1 : entry % (int)args.cache.experts;
  }

  static DEVICE void ask(const Args& args, int count, int guesses, int own_guess) {
    const Cache& cache = args.cache;
    headrace::Mailbox& mailbox = *args.mailbox;
    const int clock = *args.clock, experts = (int)cache.experts;
    for (int i = threadIdx.x; i < count; i += THREADS) {
      const int evicted = cache.moves->moves[i].evicted;
      headrace::Eviction eviction{-1};
      if (evicted >= 0) {
        const u32 warmth = load_entry(cache.entries + evicted).warmth;
        eviction = {evicted / experts, evicted % experts,
                    log_count(warmth, (u32)clock * TICKS_PER_TOKEN)};
      }
      mailbox.evictions[i] = eviction;
    }
    if (own_guess >= 0) mailbox.guesses[threadIdx.x] = own_guess;
    if (threadIdx.x == 0) {
      mailbox.in_prompt = (int)args.in_prompt, mailbox.guess_count = guesses;
      mailbox.sure_guesses = guesses ? load_fresh(args.staging.rounds->sure_guesses) : 0;
    }
    post(mailbox, *cache.moves, (int)args.layer, clock, count, cache.moves->assist_count);
  }

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    await_inputs();
    Moves& moves = *args.cache.moves;
    const headrace::Mailbox& mailbox = *args.mailbox;
    const int count = moves.count,
              own_guess = threadIdx.x < GUESSES ? guess(args, threadIdx.x) : -1;
    const int guesses = __syncthreads_count(own_guess >= 0);
    if (count + guesses + moves.assist_count == 0) return;
    ask(args, count, guesses, own_guess);
    if (count + guesses == 0) return;

    const bool answered = args.watchdog.await_host(&mailbox.fetched, moves.ticket);
    const auto read = [&](const unsigned long long& word) { return answered ? __ldcv(&word) : 0; };
    // A warp to each list, so that their trips over the link overlap.
    if (warp() >= 2) {
      const int parts = (int)args.own.parts;
      for (int i = threadIdx.x - 64; i < count * parts; i += THREADS - 64)
        args.own.sources[moves.moves[i / parts].expert * parts + i % parts] =
            read(mailbox.addresses[i / parts][i % parts]);
    } else if (warp() == 1) {
      const int parts = (int)args.next.parts;
      for (int i = lane(); i < guesses * parts; i += 32)
        args.next.sources[guess(args, i / parts) * parts + i % parts] =
            read(mailbox.guessed[i / parts][i % parts]);
    } else {
      for (int i = lane(); i < count; i += 32) {
        const headrace::Demotion demotion{read(mailbox.demotions[i].address),
                                          read(mailbox.demotions[i].bytes)};
        moves.moves[i].demoted_to = demotion.address,
        moves.moves[i].demoted_bytes = (int)demotion.bytes;
      }
    }
  }
};

// Carries out the moves.
template <bool DEMOTES>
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
    for_each_segment<WARPS, DEMOTES>(
        args.moves, count, args.cut, [&](const Move& move, int index, Segment segment) {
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
    const float4* host_results;
    uint2* results;
    i64 quads;  // in a row
  };
  static constexpr int THREADS = 512;

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    await_inputs();
    const int quads = (int)args.quads, count = args.moves->assist_count * quads;
    if ((int)blockIdx.x * THREADS >= count ||
        !args.watchdog.await_host(&args.mailbox->assisted, args.moves->ticket))
      return;
    for (int i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS)
      args.results[args.assisted[i / quads] * args.quads + i % quads] =
          to_wide_halves(__ldcv(args.host_results + i));
  }
};
