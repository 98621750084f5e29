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
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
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

// The warp's 16 x 16 by 16 x 8 product on the tensor cores, added to `sums`.
DEVICE void mma(float (&sums)[4], half2 a0, half2 a1, half2 a2, half2 a3, half2 b0, half2 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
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

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
