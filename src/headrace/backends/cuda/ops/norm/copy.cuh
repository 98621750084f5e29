// Copies rows into columns of wider ones, or to another precision.
#pragma once
#include "outliers.cuh"

template <class Source, class Target>
struct CopyRows : Kernel {
  struct Args {
    const Source* source;
    i64 width;
    Target* target;
    i64 target_width;
  };
  static constexpr int THREADS = 256;

  static DEVICE void store(float& to, float x) { to = x; }
  static DEVICE void store(float& to, half x) { to = from_wide_half(x); }
  static DEVICE void store(half& to, float x) { to = to_wide_half(x); }
  static DEVICE void store(half& to, half x) { to = x; }

  static DEVICE void run(const Args& args) {
    let_next_kernel_start();
    await_inputs();
    const i64 token = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= args.width) return;
    store(args.target[token * args.target_width + column],
          args.source[token * args.width + column]);
  }
};
