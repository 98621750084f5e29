// Small pieces that every kernel uses.
//
// A kernel is a struct with `Args`, `THREADS`, `SHARED_BYTES` and `run`. Every field of `Args` is
// eight bytes wide. A launch names each one, and the compiler tells the launcher its type.
#pragma once
#include "constants.cuh"
#include "intrinsics.cuh"

constexpr u32 ALL_LANES = 0xffffffffu;

#ifndef offsetof  // NVRTC has no standard headers
#define offsetof(type, field) __INTADDR__(&((type*)0)->field)
#endif

// As Python's `struct` spells it.
template <class T>
constexpr int TYPE_CODE = 'q';
template <>
constexpr int TYPE_CODE<double> = 'd';

struct Kernel {
  static constexpr int SHARED_BYTES = 0;
  static constexpr int RESIDENT_BLOCKS = 1;  // per multiprocessor; bounds the registers
};

// One token of a batch; ROW in batch.py has the same fields.
struct alignas(16) Row {
  int position;    // negative in the rows that only pad a step to its graph's size
  int first_page;  // where its sequence's pages start in the page table
  int span_rows;   // the length of the span that starts at this row, else 0
  int state;       // its sequence's slot
  int state_in;    // the slot a span starts from; negative for zeros
  int state_out;   // the slot that gets the state after this token; negative for none
  int lag;         // how far images have put its first rotary position behind `position`
  unsigned short down, across;  // what the other two add to that
};

template <class T>
DEVICE constexpr T least(T a, T b) {
  return a < b ? a : b;
}
template <class T>
DEVICE constexpr T most(T a, T b) {
  return a > b ? a : b;
}
DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <class T>
DEVICE T& shared() {
  return *reinterpret_cast<T*>(shared_bytes);
}

// For memory that another running kernel, or the host, also uses.
template <class T>
DEVICE T load_fresh(const T& from) {
  return *(const volatile T*)&from;
}
template <class T>
DEVICE void store_now(T& to, T value) {
  *(volatile T*)&to = value;
}

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }
DEVICE float infinity() { return __uint_as_float(0x7f800000u); }
DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(fminf(-x, 80.0f))); }
DEVICE float silu(float x) { return x * sigmoid(x); }

// Out of range it is infinite, never clipped, so that the request fails instead of going wrong.
DEVICE half to_half(float x) { return (half)to_half2(x, 0.0f); }

// An unsigned key that sorts as the float does, and back.
DEVICE u32 sort_key(float x) {
  const u32 bits = __float_as_uint(x);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}
DEVICE float from_sort_key(u32 key) { return __uint_as_float(key >> 31 ? key << 1 >> 1 : ~key); }

template <int LANES = 32>
DEVICE float lane_sum(float x) {
#pragma unroll
  for (int step = LANES / 2; step; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

// The block-wide reductions return their result to every thread. `scratch` has a cell per warp.
template <int THREADS>
DEVICE float block_sum(float x, float* scratch) {
  x = lane_sum(x);
  __syncthreads();
  if (lane() == 0) scratch[warp()] = x;
  __syncthreads();
  return lane_sum(lane() < THREADS / 32 ? scratch[lane()] : 0.0f);
}

struct Ranked {
  u32 key;
  u32 index;
};

// The largest key; among equal keys, the lowest index.
DEVICE Ranked warp_best(Ranked own) {
  const u32 key = __reduce_max_sync(ALL_LANES, own.key);
  return {key, __reduce_min_sync(ALL_LANES, own.key == key ? own.index : ~0u)};
}

template <int THREADS>
DEVICE Ranked block_best(Ranked own, Ranked* scratch) {
  own = warp_best(own);
  __syncthreads();
  if (lane() == 0) scratch[warp()] = own;
  __syncthreads();
  return warp_best(lane() < THREADS / 32 ? scratch[lane()] : Ranked{0, ~0u});
}

// The sum of `x` over the threads before this one; `total` gets the sum over all.
template <int THREADS>
DEVICE int block_prefix(int x, int* scratch, int& total) {
  int running = x;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int below = __shfl_up_sync(ALL_LANES, running, step);
    if (lane() >= step) running += below;
  }
  __syncthreads();
  if (lane() == 31) scratch[warp()] = running;
  __syncthreads();
  const int of_warp = lane() < THREADS / 32 ? scratch[lane()] : 0;
  total = __reduce_add_sync(ALL_LANES, of_warp);
  return running - x + __reduce_add_sync(ALL_LANES, lane() < warp() ? of_warp : 0);
}
