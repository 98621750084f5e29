// Stands in for the kernels' intrinsics.cuh, so that they run on the CPU. A block's threads are
// fibers that switch only at barriers and warp collectives (fibers.cpp). Blocks run one by one.
#pragma once
#include <math.h>
#include <string.h>

#include "fibers.h"

#define DEVICE inline
#define __device__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
using half = u16;
using half2 = u32;

struct alignas(8) uint2 {
  u32 x, y;
};
struct alignas(16) uint4 {
  u32 x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

template <class To, class From>
inline To same_bits(From from) {
  return __builtin_bit_cast(To, from);
}
inline float __uint_as_float(u32 bits) { return same_bits<float>(bits); }
inline u32 __float_as_uint(float x) { return same_bits<u32>(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __expf expf
#define __sinf sinf
#define __cosf cosf
inline int __popc(u32 x) { return __builtin_popcount(x); }
inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) {
  return ((u64)high << 32 | low) >> (shift & 31);
}

inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i)
    result |= (((u64)high << 32 | low) >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

template <class T>
inline T __ldg(const T* from) {
  return *from;
}
template <class T>
inline T __ldcg(const T* from) {
  return *from;
}
template <class T>
inline T __ldcs(const T* from) {
  return *from;
}
template <class T>
inline void __stcs(T* to, T x) {
  *to = x;
}
template <class T>
inline T __ldcv(const T* from) {
  return *from;
}
template <class T>
inline T atomicAdd(T* to, T x) {
  const T before = *to;
  *to += x;
  return before;
}
inline void atomicAdd(float4* to, float4 x) {
  *to = {to->x + x.x, to->y + x.y, to->z + x.z, to->w + x.w};
}
template <class T>
inline void atomicMax(T* to, T x) {
  if (x > *to) *to = x;
}
inline u32 load_acquire(const u32& flag) { return __atomic_load_n(&flag, __ATOMIC_ACQUIRE); }
inline void __threadfence() {}
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

inline void __syncthreads() { count_in_block(0); }
inline int __syncthreads_count(int vote) { return count_in_block(vote != 0); }
inline void __syncwarp() { exchange_in_warp(nullptr, 0); }

template <class T>
inline T from_lane(T own, int lane) {
  memcpy(&own, exchange_in_warp(&own, sizeof own)[lane], sizeof own);
  return own;
}
template <class T>
inline T __shfl_sync(u32, T own, int lane) {
  return from_lane(own, lane % 32);
}
template <class T>
inline T __shfl_xor_sync(u32, T own, int mask) {
  return from_lane(own, threadIdx.x % 32 ^ mask);
}
template <class T>
inline T __shfl_up_sync(u32, T own, u32 step) {
  return from_lane(own, threadIdx.x % 32 - (threadIdx.x % 32 >= step ? step : 0));
}

template <class T, class Combine>
inline T reduce_in_warp(T own, Combine combine) {
  const LaneWords* lanes = exchange_in_warp(&own, sizeof own);
  T result = lanes[0][0];
  for (int i = 1; i < 32; ++i) result = combine(result, (T)lanes[i][0]);
  return result;
}
inline u32 __reduce_max_sync(u32, u32 own) {
  return reduce_in_warp(own, [](u32 a, u32 b) { return a > b ? a : b; });
}
inline u32 __reduce_min_sync(u32, u32 own) {
  return reduce_in_warp(own, [](u32 a, u32 b) { return a < b ? a : b; });
}
inline int __reduce_add_sync(u32, int own) {
  return reduce_in_warp(own, [](int a, int b) { return a + b; });
}

inline auto opaque(auto x) { return x; }

template <bool SIGNED_BYTES>
inline int dot4(u32 first, u32 second, u32 bytes, int sum) {
  for (int i = 0; i < 4; ++i, bytes >>= 8)
    sum += (short)((i < 2 ? first : second) >> i % 2 * 16) *
           (SIGNED_BYTES ? (signed char)bytes : (u8)bytes);
  return sum;
}

inline void mma(half2 (&sums)[2], half2 a0, half2 a1, half2 a2, half2 a3, half2 b0, half2 b1) {
  float wide[] = {to_float(sums[0]), to_float(sums[0] >> 16), to_float(sums[1]),
                  to_float(sums[1] >> 16)};
  mma(wide, a0, a1, a2, a3, b0, b1);
  sums[0] = to_half2(wide[0], wide[1]), sums[1] = to_half2(wide[2], wide[3]);
}

template <int TILES, int STRIDE>
inline void warpgroup_mma(float (*sums)[4], half2 a0, half2 a1, half2 a2, half2 a3, const u8* b) {
  for (int n = 0; n < TILES; ++n) {
    const u32* words = reinterpret_cast<const u32*>(b + n * STRIDE) + threadIdx.x % 32;
    mma(sums[n], a0, a1, a2, a3, words[0], words[32]);
  }
}
inline void store_by_word(u8* to, uint4 x) {
  u32* words = reinterpret_cast<u32*>(to) + threadIdx.x % 32;
  words[0] = x.x, words[32] = x.y, words[64] = x.z, words[96] = x.w;
}
inline void publish_to_warpgroups() {}
inline void begin_warpgroup() {}
inline void commit_warpgroup() {}
inline void await_warpgroup() {}
template <int>
inline void give_up_registers() {}
template <int>
inline void take_registers() {}

// Bulk copies land at once.
struct Barrier {
  int parties, arrivals;
};
inline void open_barrier(Barrier* barrier, int parties) { *barrier = {parties, 0}; }
inline void copy_bulk(void* target, const void* source, int bytes, Barrier*) {
  if (((u64)target | (u64)source | bytes) % 16) __builtin_trap();
  memcpy(target, source, bytes);
}
inline void arrive(Barrier* barrier) { ++barrier->arrivals, note_progress(); }
inline void await_phase(Barrier* barrier, int phase) {
  while (barrier->arrivals / barrier->parties % 2 == phase % 2) yield();
}

inline void prefetch(const void*) {}
inline void await_inputs() {}
inline void let_next_kernel_start() {}
template <int STILL_PENDING>
inline void await_copies() {
  land_copies(STILL_PENDING);
}
