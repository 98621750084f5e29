// Everything the kernels need from the device, and the only file with PTX in it. The tests swap it
// for a CPU emulation. A `half2` is two float16 values in a word, so no CUDA header is needed.
#pragma once

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
using half = u16;
using half2 = u32;

extern __shared__ __align__(16) u8 shared_bytes[];

DEVICE float to_float(half value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value));
  return result;
}

DEVICE half2 to_half2(float low, float high) {
  half2 result;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
#else
  asm("{ .reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
      : "=r"(result)
      : "f"(low), "f"(high));
#endif
  return result;
}

DEVICE half2 subtract2(half2 a, half2 b) {
  half2 result;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

DEVICE half2 multiply2(half2 a, half2 b) {
  half2 result;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

DEVICE half2 multiply_add2(half2 a, half2 b, half2 c) {
  half2 result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Hides from the compiler how a value came about. It then neither works out each address near it
// from scratch, nor moves what follows from it out of a loop and into scarce registers.
template <class T>
DEVICE T opaque(T x) {
  if constexpr (sizeof(T) == 8) asm volatile("" : "+l"(x));
  else asm volatile("" : "+r"(x));
  return x;
}

// `sum` plus four 16-bit integers times four bytes.
template <bool SIGNED_BYTES>
DEVICE int dot4(u32 first, u32 second, u32 bytes, int sum) {
  if constexpr (SIGNED_BYTES)
    asm("dp2a.lo.s32.s32 %0, %1, %3, %0; dp2a.hi.s32.s32 %0, %2, %3, %0;"
        : "+r"(sum)
        : "r"(first), "r"(second), "r"(bytes));
  else
    asm("dp2a.lo.s32.u32 %0, %1, %3, %0; dp2a.hi.s32.u32 %0, %2, %3, %0;"
        : "+r"(sum)
        : "r"(first), "r"(second), "r"(bytes));
  return sum;
}

#if __CUDA_ARCH__ >= 800
// The warp's 16 x 16 by 16 x 8 product on the tensor cores, added to `sums`.
DEVICE void mma(float (&sums)[4], half2 a0, half2 a1, half2 a2, half2 a3, half2 b0, half2 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

DEVICE void mma(half2 (&sums)[2], half2 a0, half2 a1, half2 a2, half2 a3, half2 b0, half2 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 "
      "{%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
      : "+r"(sums[0]), "+r"(sums[1])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Starts copying 16 aligned bytes from global to shared memory.
DEVICE void copy_async(void* target, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(
                   (u32)__cvta_generic_to_shared(target)),
               "l"(source)
               : "memory");
}

// The same for 4 bytes, by way of the first-level cache.
DEVICE void copy_word_async(void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4;" ::"r"(
                   (u32)__cvta_generic_to_shared(target)),
               "l"(source)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_PENDING>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
}
#else
// Turing multiplies eight columns at a time, copies through registers, and reduces by shuffles.
DEVICE void mma(float (&sums)[4], half2 a0, half2 a1, half2 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(b));
}

DEVICE void mma(half2 (&sums)[2], half2 a0, half2 a1, half2 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%0, %1};"
      : "+r"(sums[0]), "+r"(sums[1])
      : "r"(a0), "r"(a1), "r"(b));
}

DEVICE void mma(auto& sums, half2 a0, half2 a1, half2 a2, half2 a3, half2 b0, half2 b1) {
  mma(sums, a0, a1, b0), mma(sums, a2, a3, b1);
}

DEVICE void copy_async(void* target, const void* source) {
  *static_cast<uint4*>(target) = __ldcg(static_cast<const uint4*>(source));
}

DEVICE void copy_word_async(void* target, const void* source) {
  *static_cast<u32*>(target) = __ldca(static_cast<const u32*>(source));
}

DEVICE void commit_copies() {}

template <int STILL_PENDING>
DEVICE void await_copies() {}

// Only for all 32 lanes.
template <class T, class Combine>
DEVICE T reduce_in_warp(T x, Combine combine) {
#pragma unroll
  for (int step = 16; step; step /= 2) x = combine(x, __shfl_xor_sync(~0u, x, step));
  return x;
}
#define __reduce_max_sync(lanes, x) reduce_in_warp(x, [](auto a, auto b) { return a > b ? a : b; })
#define __reduce_min_sync(lanes, x) reduce_in_warp(x, [](auto a, auto b) { return a < b ? a : b; })
#define __reduce_add_sync(lanes, x) reduce_in_warp(x, [](auto a, auto b) { return a + b; })
#endif

// On sm_90, four warps start TILES `mma` each at once. For the n-th, the lanes' words b0 lie in
// order at `b + n * STRIDE` in shared memory, and then their words b1. Whoever wrote those must
// have published them before a barrier. The registers are busy from `begin_warpgroup` until
// `await_warpgroup`.
#define SUMS_1(n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define SUMS_4(n) SUMS_1(n), SUMS_1(n + 1), SUMS_1(n + 2), SUMS_1(n + 3)
#define FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_32 \
  FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_64                                                                            \
  FIRST_32                                                                                  \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
  "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(TOKENS, SUMS, OPERANDS, ...)                                                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #TOKENS "k16.f32.f16.f16 {" SUMS "}, " OPERANDS \
               ", 1, 1, 1, 0;"                                                                     \
               : __VA_ARGS__                                                                       \
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(place))
template <int TILES, int STRIDE>
DEVICE void warpgroup_mma(float (*sums)[4], half2 a0, half2 a1, half2 a2, half2 a3, const u8* b) {
  static_assert(TILES == 4 || TILES == 8 || TILES == 16);
  const u64 place =
      (u64)(STRIDE / 16) << 32 | ((u32)__cvta_generic_to_shared(b) / 16 + (128 / 16 << 16));
  if constexpr (TILES == 4) WGMMA(32, FIRST_16, "{%16, %17, %18, %19}, %20", SUMS_4(0));
  else if constexpr (TILES == 8)
    WGMMA(64, FIRST_32, "{%32, %33, %34, %35}, %36", SUMS_4(0), SUMS_4(4));
  else
    WGMMA(128, FIRST_64, "{%64, %65, %66, %67}, %68", SUMS_4(0), SUMS_4(4), SUMS_4(8), SUMS_4(12));
}

// The warp writes its lanes' first words in order, then their second words, and so on.
DEVICE void store_by_word(u8* to, uint4 x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   (u32)__cvta_generic_to_shared(to + threadIdx.x % 32 * 16)),
               "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
               : "memory");
}

DEVICE void publish_to_warpgroups() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void begin_warpgroup() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_warpgroup() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void await_warpgroup() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// A whole warpgroup changes how many registers its threads have.
template <int LEFT>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LEFT));
}
template <int IN_ALL>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(IN_ALL));
}

// From sm_90 on, a unit of its own copies runs of aligned bytes. Unlike `copy_async`, these copies
// do not hold up the other blocks of a multiprocessor while they wait for memory. A barrier's phase
// ends once all its parties have arrived and the copies they started have landed.
using Barrier = u64;

DEVICE void open_barrier(Barrier* barrier, int parties) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;" ::"r"(
                   (u32)__cvta_generic_to_shared(barrier)),
               "r"(parties)
               : "memory");
}

DEVICE void copy_bulk(void* target, const void* source, int bytes, Barrier* barrier) {
  asm volatile(
      "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%3], %2;"
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          (u32)__cvta_generic_to_shared(target)),
      "l"(source), "r"(bytes), "r"((u32)__cvta_generic_to_shared(barrier))
      : "memory");
}

DEVICE void arrive(Barrier* barrier) {
  asm volatile(
      "mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"((u32)__cvta_generic_to_shared(barrier))
      : "memory");
}

DEVICE void await_phase(Barrier* barrier, int phase) {
  for (u32 ended = 0; !ended;)
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, "
        "p; }"
        : "=r"(ended)
        : "r"((u32)__cvta_generic_to_shared(barrier)), "r"(phase % 2)
        : "memory");
}

DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// From sm_90 on, a kernel in a graph starts while earlier ones still run. Until it has called
// `await_inputs` it may read only what they do not write, and may write nothing.
DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Of a flag that the host sets. A fence in its place would take another trip over the link.
DEVICE u32 load_acquire(const u32& flag) {
  u32 value;
  asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(&flag) : "memory");
  return value;
}

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
