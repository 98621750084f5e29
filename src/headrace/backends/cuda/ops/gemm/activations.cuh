// What joins an MLP's gate and up products.
#pragma once
#include "common.cuh"

struct Apart {
  static constexpr bool ALTERNATING = false;
};

// The rows of the two matrices, taken together, are gate 0, up 0, gate 1 and so on.
template <class Activation>
struct Alternating : Activation {
  static constexpr bool ALTERNATING = true;
};

struct SwiGLU : Apart {
  static DEVICE float apply(float gate, float up) { return silu(gate) * up; }
};

// GELU's tanh form, since (1 + tanh(y)) / 2 = sigmoid(2y).
struct GeGLU : Apart {
  static DEVICE float apply(float gate, float up) {
    return gate * sigmoid(1.5957691216f * gate * (1 + 0.044715f * gate * gate)) * up;
  }
};

// gpt-oss's. Comparing, unlike fminf, keeps a NaN.
struct SwiGLUOAI : Apart {
  static DEVICE float apply(float gate, float up) {
    gate = gate > 7.0f ? 7.0f : gate;
    return gate * sigmoid(1.702f * gate) * ((fabsf(up) > 7.0f ? copysignf(7.0f, up) : up) + 1);
  }
};
