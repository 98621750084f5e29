// Notes when the kernel before it ended, while the one after it starts as early as ever.
#pragma once
#include "common.cuh"

struct Stamp : Kernel {
  struct Args {
    u64* time;
  };
  static constexpr int THREADS = 32;

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    await_inputs();
    if (threadIdx.x == 0) *args.time = nanoseconds();
  }
};
