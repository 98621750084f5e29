// What the kinds of attention share: their pages, their tasks and the joining of their segments.
#pragma once

#include "runner.h"
#include "spans.h"

namespace headrace {

inline int pages_of(const Span& span) { return divide_up(span.start + span.length, PAGE_TOKENS); }

void check_pages(const Spans& spans, int page_count);

// Some of a span's queries that share a key/value head, counted token by token, against one segment
// of its pages.
struct AttentionTask {
  const Span* span;
  int kv_head;
  int first_query;
  int queries;
  int segment;
};

// Each of a token's `kv_heads` has `group` queries.
void add_tasks(const Span& span, int kv_heads, int group, int segments,
               std::vector<AttentionTask>& tasks);

// Writes at most MOST_HEAD_DIM codes, `stride` bytes apart, and returns their scale.
float round_to_int8(const Kernels& kernels, const float* values, int count, uint8_t* codes,
                    size_t stride = 1);

// Weighs one query's results from the segments of its context. They are `stride` floats apart, and
// each has the log of its mass `mass_at` floats in.
void merge_segments(const Kernels& kernels, const float* partials, int segments, int stride,
                    int mass_at, std::span<float> out);

}  // namespace headrace
