// From chosen experts to work items: sorting tokens by expert, and finding slots.
#pragma once
#include "top_k.cuh"
#include "work_item.cuh"

// How misses reach the host: experts it must bring into RAM, and those the CPU computes.
struct HostArgs {
  headrace::Mailbox* mailbox;  // null when every expert is mapped and the CPU takes no share
  i64 serves_fetches;
  u32* tallies;  // of each entry's uses, for a host that serves fetches
  i64 layer;     // as the host numbers it
  double cpu_share;
  double row_cost;  // on the CPU, of each further row, where an expert's first costs one
  i64 most_assists;
  const uint4* inputs;
  uint4* host_inputs;
  i64 input_quads;  // 16-byte pieces in a token's row
  int* assisted;    // the assignment behind each of the host's output rows
};

// One block, with a thread to each expert. The experts in use are taken `wave_size` at a time, so
// that any number of them pass through any number of slots. A step also chooses here, and a
// second block makes its guess.
template <class R, bool IS_STEP, bool CACHED, int LEAST_THREADS>
struct Route : Kernel {
  static constexpr int EXPERTS = R::EXPERTS, TOP_K = R::TOP_K;
  struct Args {
    ChoiceArgs choice;
    int* assignments;
    WorkItem* items;
    Notice* notices;  // null unless a lone token's experts fit one wave
    i64 item_count;
    i64 item_tokens;
    i64 wave;
    i64 wave_size;
    Cache cache;
    const int* clock;
    i64 tokens_after;  // in the prompt, behind this piece
    i64 is_streamed;   // so its experts are counted already, and the next layer's are arriving
    HostArgs host;
    GuessArgs ahead;
  };
  static constexpr int THREADS = most(LEAST_THREADS, ceil_div(EXPERTS, 32) * 32);
  struct Shared {
    Ranked best[32];
    int sums[32];
    int cursors[EXPERTS];
    float heats[EXPERTS];
    int keys[EXPERTS];  // by which the CPU's share is chosen
    short missing[EXPERTS];
    bool wanted[EXPERTS];
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);

  // This thread's expert.
  struct Own {
    int first, count;  // its run of the sorted assignments
    bool wanted;       // in this wave, and computed on the GPU
  };

  static DEVICE Own sort_by_expert(const Args& args) {
    Shared& all = shared<Shared>();
    const int expert = threadIdx.x, assignments = (int)args.choice.tokens * TOP_K;
#pragma unroll 8
    for (int i = threadIdx.x; i < assignments; i += THREADS)
      if (const int chosen = args.choice.experts[i]; chosen >= 0)
        atomicAdd(all.cursors + chosen, 1);
    __syncthreads();
    const int count = expert < EXPERTS ? all.cursors[expert] : 0;
    int total;  // one scan gives both the run's start and the expert's rank among those in use
    const int before = block_prefix<THREADS>(count << 11 | (count > 0), all.sums, total);
    if (expert < EXPERTS) all.cursors[expert] = before >> 11;
    __syncthreads();
#pragma unroll 8
    for (int i = threadIdx.x; i < assignments; i += THREADS)
      if (const int chosen = args.choice.experts[i]; chosen >= 0)
        args.assignments[atomicAdd(all.cursors + chosen, 1)] = i;
    return {before >> 11, count, count > 0 && (before & 2047) / (int)args.wave_size == args.wave};
  }

  // A lone token needs no sorting: its choices are its assignments.
  static DEVICE Own choose_alone(const Args& args, i64 resident_at) {
    Shared& all = shared<Shared>();
    if (warp() == 0) {
      const int chosen = top_k<R>(args.choice, 0, false);
      if (lane() < TOP_K) args.assignments[lane()] = lane(), all.cursors[chosen] = lane() + 1;
    }
    __syncthreads();
    const int after = threadIdx.x < EXPERTS ? all.cursors[threadIdx.x] : 0;
    if (after) args.notices[after - 1].announce(resident_at, threadIdx.x);
    return {after - 1, after > 0, after > 0};
  }

  // A prompt's tokens count for less the further they lie from its end; the early ones not at all.
  static DEVICE float heat(const Args& args, const Own& own) {
    if constexpr (IS_STEP) return own.count;
    Shared& all = shared<Shared>();
    constexpr int REMEMBERED = 8 * HALF_LIFE / TICKS_PER_TOKEN;
    const int tokens = (int)args.choice.tokens, end = tokens + (int)args.tokens_after;
    for (int i = most(0, end - REMEMBERED) * TOP_K + threadIdx.x; i < tokens * TOP_K; i += THREADS)
      atomicAdd(all.heats + args.choice.experts[i],
                exp2f((i / TOP_K + 1 - end) * (1.0f * TICKS_PER_TOKEN / HALF_LIFE)));
    __syncthreads();
    return own.wanted ? all.heats[threadIdx.x] : 0;
  }

  // A step gives the CPU the misses that have most left to cross the link, and among equals the
  // coldest, for as long as it would end first. A share of 2/3 takes it to be twice as fast. It
  // gets no more than that share, or the cache would stop following the text.
  static DEVICE bool ends_sooner_on_cpu(const Args& args, bool missing, int age) {
    constexpr int AGE_BITS = 27, OLDEST = (1 << AGE_BITS) - 1;
    constexpr float MOST_CREDIT = 2;
    Shared& all = shared<Shared>();
    const float credit = args.cache.moves->assist_credit, share = args.host.cpu_share;
    const int entry = (int)(args.cache.layer * args.cache.experts) + threadIdx.x;
    const int left = missing ? args.ahead.staging.eighths_left(entry, (int)args.ahead.segments) : 0;
    const int key = left << AGE_BITS | least(most(age, -OLDEST / 2) + OLDEST / 2, OLDEST);
    int misses;
    const int place = block_prefix<THREADS>(left > 0, all.sums, misses);
    if (left) all.keys[place] = key;
    __syncthreads();
    // With this one and all before it on the CPU, or this one and all after it on the link.
    int on_cpu = 1, on_link = 0;
    for (int i = 0; left && i < misses; ++i)
      if (all.keys[i] > key || (all.keys[i] == key && i < place)) ++on_cpu;
      else on_link += all.keys[i] >> AGE_BITS;
    const float due = credit + misses * share;
    const bool assisted =
        left && on_cpu <= due && 8 * on_cpu * fminf(share, 1 - share) <= on_link * share;
    const int assists = __syncthreads_count(assisted);
    if (threadIdx.x == 0) args.cache.moves->assist_credit = fminf(due - assists, MOST_CREDIT);
    return assisted;
  }

  // A prompt gives it the misses that have the fewest tokens, as many as it computes while the
  // others cross the link.
  static DEVICE bool is_among_rarest(const Args& args, bool missing, int tokens) {
    Shared& all = shared<Shared>();
    int misses;
    const int place = block_prefix<THREADS>(missing, all.sums, misses);
    if (missing) all.keys[place] = tokens;
    __syncthreads();
    int experts = 0, rows = 0;
    for (int i = 0; missing && i < misses; ++i)
      if (all.keys[i] < tokens || (all.keys[i] == tokens && i <= place))
        ++experts, rows += all.keys[i];
    const float share = args.host.cpu_share,
                cost = experts + (rows - experts) * (float)args.host.row_cost;
    return missing && rows <= args.host.most_assists &&
           cost * (1 - share) <= (misses - experts) * share;
  }

  // Returns the number of assists written, and takes their experts out of `missing` and
  // `own.wanted`.
  static DEVICE int share_with_cpu(const Args& args, Own& own, bool& missing, int age) {
    Shared& all = shared<Shared>();
    bool assisted = IS_STEP ? ends_sooner_on_cpu(args, missing, age)
                            : is_among_rarest(args, missing, own.count);
    if (__syncthreads_count(assisted) == 0) return 0;
    int offered, assists;
    const int first = block_prefix<THREADS>(assisted ? own.count : 0, all.sums, offered);
    assisted = assisted && first + own.count <= args.host.most_assists;
    block_prefix<THREADS>(assisted ? own.count : 0, all.sums, assists);
    if (assisted) {
      missing = own.wanted = false;
      atomicAdd(&args.cache.counters->assists, 1ull);
      for (int i = 0; i < own.count; ++i) {
        const int assignment = args.host.assisted[first + i] = args.assignments[own.first + i];
        args.host.mailbox->assists[first + i] = {(int)threadIdx.x, assignment / TOP_K, first + i};
      }
    }
    for (int i = threadIdx.x; assists && i < args.choice.tokens * args.host.input_quads;
         i += THREADS)
      args.host.host_inputs[i] = args.host.inputs[i];
    return assists;
  }

  // Warms this wave's experts and finds slots for the missing ones. Returns this expert's slot.
  static DEVICE int place_in_slots(const Args& args, Own& own, Entry entry, int clock) {
    Shared& all = shared<Shared>();
    const Cache& cache = args.cache;
    const u32 now = (u32)clock * TICKS_PER_TOKEN;
    const float added = heat(args, own);
    if (own.wanted) {
      cache.entry(threadIdx.x).warmth = entry.warmth = add_heat(entry.warmth, now, added);
      if (entry.slot >= 0) cache.slots[entry.slot].warmth = entry.warmth;
      if (args.host.serves_fetches)
        atomicAdd(args.host.tallies + cache.layer * cache.experts + threadIdx.x, (u32)own.count);
    }
    bool missing = own.wanted && entry.slot < 0;
    if (threadIdx.x < EXPERTS) all.wanted[threadIdx.x] = own.wanted;
    int misses = __syncthreads_count(missing), assists = 0;
    if (threadIdx.x == 0) cache.moves->count = cache.moves->assist_count = 0;
    if (misses == 0) return entry.slot;

    if (threadIdx.x == 0) atomicAdd(&cache.counters->misses, (u64)misses);
    if (threadIdx.x == 0 && args.is_streamed) atomicAdd(&cache.counters->uses, (u64)misses);
    if (args.host.cpu_share > 0)
      assists = share_with_cpu(args, own, missing, (int)(now - entry.warmth));
    const int place = block_prefix<THREADS>(missing, all.sums, misses);
    if (threadIdx.x == 0) cache.moves->assist_count = assists;
    if (missing) all.missing[place] = threadIdx.x;
    if (missing && args.host.serves_fetches) {
      args.host.mailbox->experts[place] = threadIdx.x;
      args.host.mailbox->heat[place] = added;
    }
    if (assists && !args.host.serves_fetches)  // else LocateExperts posts it, with the evictions
      post(*args.host.mailbox, *cache.moves, (int)args.host.layer, clock, 0, assists);
    __syncthreads();
    const auto in_use = [&](const Slot& slot) {
      if (!IS_STEP && args.is_streamed && slot.layer == cache.layer + 1) return true;
      return slot.layer == cache.layer && all.wanted[slot.expert];
    };
    admit<THREADS>(cache, all.missing, misses, now, !IS_STEP, in_use, all.best);
    return missing ? cache.entry(threadIdx.x).slot : entry.slot;
  }

  static DEVICE void list_items(const Args& args, const Own& own, i64 address) {
    const int tokens = (int)args.item_tokens,
              own_items = own.wanted ? ceil_div(own.count, tokens) : 0;
    int items;
    const int first_item = block_prefix<THREADS>(own_items, shared<Shared>().sums, items);
    for (int i = 0; i < own_items; ++i)
      args.items[first_item + i] = {address, own.first + i * tokens, (short)threadIdx.x,
                                    (short)least(tokens, own.count - i * tokens)};
    for (int i = items + threadIdx.x; i < args.item_count; i += THREADS) args.items[i] = {};
  }

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    Shared& all = shared<Shared>();
    const bool is_expert = threadIdx.x < EXPERTS;
    if (is_expert) all.cursors[threadIdx.x] = 0, all.heats[threadIdx.x] = 0;
    const int clock = CACHED ? *args.clock : 0;
    if (IS_STEP && CACHED && blockIdx.x == 1) {
      __syncthreads();
      await_inputs();
      return guess<R, THREADS>(args.ahead, args.choice, args.cache, all.cursors, all.best);
    }
    // The tables may be read early: only Route writes them in a step, and no kernel behind the
    // experts' gate product starts before a Route that had misses has ended.
    const Entry entry = is_expert ? load_entry(&args.cache.entry(threadIdx.x)) : Entry{-1, 0};
    const i64 resident_at = entry.slot < 0 ? 0 : args.cache.addresses[entry.slot];
    for (int i = 8 * threadIdx.x; CACHED && i < args.cache.slot_count; i += 8 * THREADS)
      prefetch(args.cache.slots + i);
    const bool is_alone = IS_STEP && CACHED && args.notices;
    __syncthreads();
    await_inputs();
    if (IS_STEP && !is_alone) {
      for (int token = warp(); token < args.choice.tokens; token += THREADS / 32)
        top_k<R>(args.choice, token, args.choice.rows[token].position < 0);
      __syncthreads();
    }

    Own own = is_alone ? choose_alone(args, resident_at) : sort_by_expert(args);
    const int uses = __syncthreads_count(own.wanted);
    if (threadIdx.x == 0 && !args.is_streamed) atomicAdd(&args.cache.counters->uses, (u64)uses);
    int slot = entry.slot;
    if constexpr (CACHED) slot = place_in_slots(args, own, entry, clock);

    const i64 address = slot == entry.slot ? resident_at : args.cache.addresses[slot];
    if (!is_alone) return list_items(args, own, address);
    if (own.count) args.items[own.first] = {address, own.first, (short)threadIdx.x, own.wanted};
  }
};
