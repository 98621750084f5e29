// What joins an MLP's gate and up products.
#pragma once
#include "common.cuh"

struct SwiGLU {
  static DEVICE float apply(float gate, float up) { return silu(gate) * up; }
};

// GELU's tanh form, since (1 + tanh(y)) / 2 = sigmoid(2y).
struct GeGLU {
  static DEVICE float apply(float gate, float up) {
    return gate * sigmoid(1.5957691216f * gate * (1 + 0.044715f * gate * gate)) * up;
  }
};
