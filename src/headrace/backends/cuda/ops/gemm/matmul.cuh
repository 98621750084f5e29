// Matrix products from stored weights. One launch runs several products side by side, each with its
// own encodings and shape.
#pragma once
#include "dequantize_grouped.cuh"
#include "dot.cuh"
#include "gemm.cuh"
#include "gemv.cuh"
#include "gemv_float.cuh"

// COUNT products, each of one of the Kinds. At most one, the first, is over experts.
template <int WARPS, int RESIDENT, int COUNT, class Finder, class... Kinds>
struct Matmul {
  struct Args {
    GemmArgs products[COUNT];
    Finder finder;
  };
  static constexpr int THREADS = 32 * WARPS;
  static constexpr int RESIDENT_BLOCKS = RESIDENT;
  static constexpr int SHARED_BYTES = [] {
    int bytes = 0;
    ((bytes = most(bytes, Kinds::SHARED_BYTES)), ...);
    return bytes;
  }();

  static DEVICE void run(const Args& args) {
    int index = 0, kind = 0;
#pragma unroll
    for (int i = 1; i < COUNT; ++i) index += (int)blockIdx.x >= (int)args.products[i].first_block;
    const GemmArgs& product = args.products[index];
    const int block = blockIdx.x - (int)product.first_block;
    constexpr bool ALIKE = sizeof...(Kinds) == 1;
    ((ALIKE || product.kind == kind++ ? Kinds::run(product, args.finder, block) : void()), ...);
  }
};
