#include "paged.h"

#include <cmath>

namespace headrace {

void check_pages(const Spans& spans, int page_count) {
  const auto exists = [&](int page) { return page >= 0 && page < page_count; };
  for (const Span& span : spans.all) {
    require(int(span.pages.size()) >= pages_of(span) &&
                std::all_of(span.pages.begin(), span.pages.begin() + pages_of(span), exists),
            "a span lacks pages, or names one that does not exist");
  }
}

void add_tasks(const Span& span, int kv_heads, int group, int segments,
               std::vector<AttentionTask>& tasks) {
  const int queries = span.length * group;
  for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
    // Later queries see more, so they start first.
    for (int first = (queries - 1) / QUERY_ROWS * QUERY_ROWS; first >= 0; first -= QUERY_ROWS) {
      for (int segment = 0; segment < segments; ++segment) {
        tasks.push_back({&span, kv_head, first, std::min(QUERY_ROWS, queries - first), segment});
      }
    }
  }
}

float round_to_int8(const Kernels& kernels, const float* values, int count, uint8_t* codes,
                    size_t stride) {
  float magnitudes[MOST_HEAD_DIM] = {};
  for (int i = 0; i < count; ++i) magnitudes[i] = std::abs(values[i]);
  const float largest = kernels.peak(magnitudes, count);
  const float inverse = largest > 1e-30f ? 127 / largest : 0;
  for (int i = 0; i < count; ++i) codes[i * stride] = uint8_t(std::lrint(values[i] * inverse));
  return largest / 127;
}

void merge_segments(const Kernels& kernels, const float* partials, int segments, int stride,
                    int mass_at, std::span<float> out) {
  float masses[MOST_SEGMENTS] = {}, total = 0;
  for (int i = 0; i < segments; ++i) masses[i] = partials[i * stride + mass_at];
  kernels.exponentials(masses, segments, kernels.peak(masses, segments), 1, masses);
  for (int i = 0; i < segments; ++i) total += masses[i];
  std::ranges::fill(out, 0.f);
  for (int i = 0; i < segments; ++i) {
    kernels.add_scaled(partials + i * stride, masses[i] / total, int(out.size()), out.data());
  }
}

}  // namespace headrace
