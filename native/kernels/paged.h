// What the kinds of attention share: their pages' rounding, and the joining of their segments.
#pragma once

#include "runner.h"
#include "spans.h"

namespace headrace {

inline int pages_of(const Span& span) { return divide_up(span.start + span.length, PAGE_TOKENS); }

// Writes at most MOST_HEAD_DIM codes, `stride` bytes apart, and returns their scale.
float round_to_int8(const Kernels& kernels, const float* values, int count, uint8_t* codes,
                    size_t stride = 1);

// Weighs one query's results from the segments of its context. They are `stride` floats apart, and
// each has the log of its mass `mass_at` floats in.
void merge_segments(const Kernels& kernels, const float* partials, int segments, int stride,
                    int mass_at, std::span<float> out);

}  // namespace headrace
