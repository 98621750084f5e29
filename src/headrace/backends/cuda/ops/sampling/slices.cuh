// A row of logits is cut into slices. A slice's peak says whether it needs reading at all.
#pragma once
#include "common.cuh"

constexpr int SLICE = 1024;
using SliceLogits = float[SLICE / 32];  // one lane's share

// NaN counts as infinite, so that it is the peak and gets reported.
DEVICE u32 peak_key(float logit) { return sort_key(logit == logit ? logit : infinity()); }

DEVICE int id_in(int slice, int j) { return slice * SLICE + 32 * j + lane(); }

template <int VOCABULARY>
DEVICE float read_logit(const float* logits, int id) {
  return id < VOCABULARY ? logits[id] : -infinity();
}

// A warp takes a whole slice, so that it has many loads in flight.
template <int VOCABULARY>
DEVICE void read_slice(const float* logits, int slice, SliceLogits& out) {
#pragma unroll
  for (int j = 0; j < SLICE / 32; ++j) out[j] = read_logit<VOCABULARY>(logits, id_in(slice, j));
}

// The mass of a logit beside that of `peak`, which may itself be banned.
DEVICE float relative_mass(float logit, float peak, float sharpness) {
  return logit > -infinity() ? __expf((logit - peak) * sharpness) : 0.0f;
}
