// Compiled once for each instruction set, with HEADRACE_VARIANT as its name.
#include "elementwise.h"
#include "encodings/grids.h"
#include "encodings/k_quants.h"
#include "encodings/small_blocks.h"
#include "float_matmul.h"
#include "integer_matmul.h"
#include "mixers.h"
#include "transposed_matmul.h"

#define QUOTED_TOKEN(token) #token
#define QUOTED(macro) QUOTED_TOKEN(macro)

namespace headrace {
namespace {

const QuantKernels* find(QuantType quant_type) {
  switch (quant_type) {
    case QuantType::F32: return &FLOAT_KERNELS<float>;
    case QuantType::F16: return &FLOAT_KERNELS<Half>;
    case QuantType::BF16: return &FLOAT_KERNELS<Brain>;
    case QuantType::FP8: return &FLOAT_KERNELS<Quarter>;
    case QuantType::Q4_0: return &INTEGER_KERNELS<Q4_0>;
    case QuantType::Q4_1: return &INTEGER_KERNELS<Q4_1>;
    case QuantType::Q5_0: return &INTEGER_KERNELS<Q5_0>;
    case QuantType::Q5_1: return &INTEGER_KERNELS<Q5_1>;
    case QuantType::Q8_0: return &INTEGER_KERNELS<Q8_0>;
    case QuantType::IQ4_NL: return &INTEGER_KERNELS<IQ4_NL>;
    case QuantType::MXFP4: return &INTEGER_KERNELS<MXFP4>;
    case QuantType::NVFP4: return &INTEGER_KERNELS<NVFP4>;
    case QuantType::GGML_NVFP4: return &INTEGER_KERNELS<GGML_NVFP4>;
    case QuantType::FP4: return &INTEGER_KERNELS<FP4>;
    case QuantType::INT4: return &INTEGER_KERNELS<INT4>;
    case QuantType::INT8: return &INTEGER_KERNELS<INT8>;
    case QuantType::UINT8: return &INTEGER_KERNELS<UINT8>;
    case QuantType::Q2_0: return &INTEGER_KERNELS<Q2_0>;
    case QuantType::Q2_K: return &INTEGER_KERNELS<Q2_K>;
    case QuantType::Q3_K: return &INTEGER_KERNELS<Q3_K>;
    case QuantType::Q4_K: return &INTEGER_KERNELS<Q4_K>;
    case QuantType::Q5_K: return &INTEGER_KERNELS<Q5_K>;
    case QuantType::Q6_K: return &INTEGER_KERNELS<Q6_K>;
    case QuantType::IQ4_XS: return &INTEGER_KERNELS<IQ4_XS>;
    case QuantType::IQ2_XXS: return &INTEGER_KERNELS<IQ2_XXS>;
    case QuantType::IQ2_XS: return &INTEGER_KERNELS<IQ2_XS>;
    case QuantType::IQ2_S: return &INTEGER_KERNELS<IQ2_S>;
    case QuantType::IQ3_XXS: return &INTEGER_KERNELS<IQ3_XXS>;
    case QuantType::IQ3_S: return &INTEGER_KERNELS<IQ3_S>;
    case QuantType::IQ1_S: return &INTEGER_KERNELS<IQ1_S>;
    case QuantType::IQ1_M: return &INTEGER_KERNELS<IQ1_M>;
    case QuantType::IQ1_XXXS: return &INTEGER_KERNELS<IQ1_XXXS>;
    case QuantType::GPTQ4: return &TRANSPOSED_KERNELS<GPTQ<4>>;
    case QuantType::GPTQ8: return &TRANSPOSED_KERNELS<GPTQ<8>>;
    case QuantType::AWQ4: return &TRANSPOSED_KERNELS<AWQ4>;
    case QuantType::E8M0: break;
  }
  return nullptr;
}

}  // namespace

namespace variants {

extern const Kernels HEADRACE_VARIANT = {
    .name = QUOTED(HEADRACE_VARIANT),
    .find = find,
    .round_inputs = round_inputs,
    .rounding_errors = rounding_errors,
    .normalise = normalise,
    .silu_gate = silu_gate,
    .gelu_gate = gelu_gate,
    .sigmoid_gate = sigmoid_gate,
    .add_scaled = add_scaled,
    .peak = peak,
    .exponentials = exponentials,
    .to_halves = to_halves,
    .attend = attend,
    .convolve = convolve,
    .delta_step = delta_step,
};

}  // namespace variants
}  // namespace headrace
