// Runs a CUDA grid on one CPU thread. See fibers.h.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include "fibers.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <vector>

constexpr int MOST_THREADS = 1024, STACK_BYTES = 64 << 10, GUARD_BYTES = 4096;

Index threadIdx, blockIdx, gridDim;
alignas(16) unsigned char shared_bytes[(228 << 10) + GUARD_BYTES];

namespace {

struct Copy {
  void* target;
  const void* source;
  int bytes;
  int group;
};

struct Fiber {
  jmp_buf resume;
  bool started, done;
  std::vector<Copy> copies;
  int committed;
  unsigned exchanges;
};

struct Barrier {
  int expected, arrived, votes, result;
  unsigned generation;
};

Fiber fibers[MOST_THREADS];
Barrier block, warps[MOST_THREADS / 32];
LaneWords offered[MOST_THREADS / 32][2][32];
jmp_buf scheduler;
unsigned long progress;
const char* fault;
void (*running_kernel)(const void*);
const void* running_args;

void open_if_complete(Barrier& barrier) {
  ++progress;
  if (barrier.arrived < barrier.expected) return;
  barrier.result = barrier.votes;
  barrier.arrived = barrier.votes = 0;
  ++barrier.generation;
}

int await(Barrier& barrier, int vote) {
  const unsigned generation = barrier.generation;
  ++barrier.arrived;
  barrier.votes += vote;
  open_if_complete(barrier);
  while (barrier.generation == generation) yield();
  return barrier.result;
}

// A fiber outlives its thread and serves the next block's, since making one is slow.
void serve() {
  for (;;) {
    running_kernel(running_args);
    fibers[threadIdx.x].done = true;
    --block.expected;
    open_if_complete(block);
    yield();
  }
}

void run_fiber(unsigned thread) {
  threadIdx = {thread, 0, 0};
  if (_setjmp(scheduler)) return;
  if (fibers[thread].started) _longjmp(fibers[thread].resume, 1);
  fibers[thread].started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {new char[STACK_BYTES], 0, STACK_BYTES};
  makecontext(&context, serve, 0);
  setcontext(&context);
}

// Each warp runs as far ahead as it can, in an order that alternates, so a missing barrier shows.
void run_block(int threads, bool backwards) {
  block = {threads};
  for (int w = 0; w < threads / 32; ++w) warps[w] = {32};
  for (int t = 0; t < threads; ++t)
    fibers[t].done = false, fibers[t].exchanges = 0, fibers[t].copies.clear();
  while (block.expected > 0) {
    const unsigned long before = progress;
    for (int w = 0; w < threads / 32; ++w)
      for (unsigned seen = ~warps[backwards ? threads / 32 - 1 - w : w].generation;;) {
        const int warp = backwards ? threads / 32 - 1 - w : w;
        if (seen == warps[warp].generation) break;
        seen = warps[warp].generation;
        for (int i = 0; i < 32; ++i)
          if (const int t = 32 * warp + (backwards ? 31 - i : i); !fibers[t].done) run_fiber(t);
      }
    if (progress == before) {
      fault = "threads wait at different barriers";
      for (Fiber& fiber : fibers) fiber.started = false;
      return;
    }
  }
}

unsigned short round_to_half(double x) {
  return __builtin_bit_cast(unsigned short, (_Float16)(float)x);
}
double low(unsigned pair) { return to_float(pair); }
double high(unsigned pair) { return to_float(pair >> 16); }
unsigned pack(double a, double b) { return round_to_half(a) | round_to_half(b) << 16; }

}  // namespace

void yield() {
  if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

void note_progress() { ++progress; }

int count_in_block(int vote) { return await(block, vote); }

const LaneWords* exchange_in_warp(const void* own, int bytes) {
  LaneWords* lanes = offered[threadIdx.x / 32][fibers[threadIdx.x].exchanges++ % 2];
  if (bytes) std::memcpy(lanes[threadIdx.x % 32], own, bytes);
  await(warps[threadIdx.x / 32], 0);
  return lanes;
}

void copy_async(void* target, const void* source, int bytes) {
  if (((std::uintptr_t)target | (std::uintptr_t)source) % bytes) fault = "a misaligned copy";
  std::memset(target, 0xff, bytes);
  fibers[threadIdx.x].copies.push_back({target, source, bytes, fibers[threadIdx.x].committed});
}

void commit_copies() { ++fibers[threadIdx.x].committed; }

void land_copies(int still_pending) {
  Fiber& fiber = fibers[threadIdx.x];
  std::erase_if(fiber.copies, [&](const Copy& copy) {
    return copy.group < fiber.committed - still_pending &&
           std::memcpy(copy.target, copy.source, copy.bytes);
  });
}

float to_float(unsigned short value) { return __builtin_bit_cast(_Float16, value); }
unsigned to_half2(float a, float b) { return pack(a, b); }
unsigned subtract2(unsigned a, unsigned b) { return pack(low(a) - low(b), high(a) - high(b)); }
unsigned multiply2(unsigned a, unsigned b) { return pack(low(a) * low(b), high(a) * high(b)); }
unsigned multiply_add2(unsigned a, unsigned b, unsigned c) {
  return pack(low(a) * low(b) + low(c), high(a) * high(b) + high(c));
}

// The fragment layout of mma.m16n8k16 in the PTX manual.
void mma(float (&sums)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
         unsigned b1) {
  const LaneWords own = {a0, a1, a2, a3, b0, b1};
  const LaneWords* lanes = exchange_in_warp(own, sizeof own);
  const int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 8; ++k) {
      const unsigned a = lanes[4 * group + k % 4][i / 2 + k / 4 * 2],
                     b = lanes[4 * (2 * pair + i % 2) + k % 4][4 + k / 4];
      sums[i] += to_float(a) * to_float(b) + to_float(a >> 16) * to_float(b >> 16);
    }
}

unsigned long long nanoseconds() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}

const char* run_grid(void (*kernel)(const void*), const void* args, const unsigned* grid,
                     int threads, int used_shared_bytes) {
  static bool backwards;
  running_kernel = kernel, running_args = args, fault = nullptr;
  gridDim = {grid[0], grid[1], grid[2]};
  for (unsigned i = 0; i < grid[0] * grid[1] * grid[2] && !fault; ++i) {
    blockIdx = {i % grid[0], i / grid[0] % grid[1], i / grid[0] / grid[1]};
    std::memset(shared_bytes, 0xff, used_shared_bytes + GUARD_BYTES);
    run_block(threads, backwards = !backwards);
    const unsigned char* guard = shared_bytes + used_shared_bytes;
    if (std::count(guard, guard + GUARD_BYTES, 0xff) < GUARD_BYTES)
      fault = "a write past the shared memory";
  }
  return fault;
}
