// The inner loops of attention and of the gated delta rule.
#pragma once

#include "latent_scores.h"
#include "simd.h"

namespace headrace {
namespace {

constexpr int QUERY_TILE = 4;

// Attention over pages of T, one page at a time, with a running softmax for each query.
template <class T>
class PageAttention {
 public:
  explicit PageAttention(const AttentionTile& tile) : tile_(tile), layout_(tile.layout) {
    std::memset(results_, 0, sizeof(float) * tile.count * layout_.value_stride);
    for (int q = 0; q < tile.count; ++q) {
      const float* sink = tile.queries[q].sink;
      peaks_[q] = sink ? *sink : -1e30f;
      masses_[q] = splat(sink ? 1.f / LANES : 0.f);
    }
  }

  void add_page(int page) {
    const uint8_t* head = head_of(page);
    const uint8_t* next = head_of(lesser(page + 1, tile_.end_page - 1));
    if (page == tile_.first_page) prefetch(head, 0, lesser<size_t>(layout_.head_bytes / 2, 8192));
    const int start = page * PAGE_TOKENS;
    for_row_tiles<QUERY_TILE>(tile_.count, [&]<int ROWS>(int first) {
      const int tokens = lesser(PAGE_TOKENS, tile_.queries[first + ROWS - 1].position + 1 - start);
      if (tokens <= 0) return;
      // Fewer queries leave registers for more columns, which hides the latency of the sums.
      constexpr int WIDE = ROWS <= 2 || LANES == 16 ? 4 : 2;
      if constexpr (WIDE * LANES > COLUMN_TILE) {
        if (layout_.value_stride % (WIDE * LANES))
          return add_tokens<ROWS, COLUMN_TILE / LANES>(head, next, start, tokens, first);
      }
      add_tokens<ROWS, WIDE>(head, next, start, tokens, first);
    });
  }

  void finish() const {
    for (int q = 0; q < tile_.count; ++q) {
      const Query& query = tile_.queries[q];
      const float mass = sum(masses_[q]), scale = mass == 0 ? 0 : 1 / mass;
      for_vectors(layout_.head_dim, [&](int i, int lanes) {
        store(query.result + i, load(results_ + q * layout_.value_stride + i) * scale, lanes);
      });
      if (query.log_mass) *query.log_mass = peaks_[q] + __builtin_logf(mass);
    }
  }

 private:
  static constexpr bool SCALED = std::is_same_v<T, int8_t>;

  const uint8_t* head_of(int page) const {
    return tile_.head + tile_.pages[page] * layout_.page_bytes;
  }

  // A step's few queries wait for memory, so the values are sent for while the keys are read, and
  // the `next` page's keys while the values are.
  template <int ROWS, int VECTORS>
  ALWAYS_INLINE void add_tokens(const uint8_t* head, const uint8_t* next, int start, int tokens,
                                int first) {
    constexpr int WIDTH = VECTORS * LANES;
    const int padded = (tokens + WIDTH - 1) / WIDTH * WIDTH;
    alignas(64) float scores[ROWS][PAGE_TOKENS];
    const float* rows[ROWS];

    UNROLLED for (int r = 0; r < ROWS; ++r) rows[r] = tile_.queries[first + r].values;
    const T* keys = reinterpret_cast<const T*>(head);
    const T* values = reinterpret_cast<const T*>(head + layout_.values_offset);
    const int latent_width = layout_.latent_width;
    if (latent_width) score_latents<T>(layout_, head, rows, padded, scores);
    for (int token = 0; token < padded && !latent_width; token += WIDTH) {
      Floats sums[ROWS][VECTORS] = {};
      add_outer_products(sums, rows, keys + token, PAGE_TOKENS, layout_.head_dim,
                         values + token * layout_.head_dim);
      UNROLLED for (int r = 0; r < ROWS; ++r) {
        UNROLLED for (int v = 0; v < VECTORS; ++v) store(scores[r] + token + v * LANES, sums[r][v]);
      }
    }

    float kept[ROWS];
    const float* scales = reinterpret_cast<const float*>(head + layout_.scales_offset);
    for (int r = 0; r < ROWS; ++r) {
      const Query& query = tile_.queries[first + r];
      const int passed = query.first_position - start, visible = query.position + 1 - start;
      kept[r] = weigh(first + r, scores[r], scales, passed, visible, padded);
      rows[r] = scores[r];
    }

    const int stride = layout_.value_stride;
    for (int column = 0; column < stride; column += WIDTH) {
      float* results = results_ + first * stride + column;
      Floats sums[ROWS][VECTORS];
      UNROLLED for (int r = 0; r < ROWS; ++r) {
        UNROLLED for (int v = 0; v < VECTORS; ++v) {
          sums[r][v] = load(results + r * stride + v * LANES) * kept[r];
        }
      }
      add_outer_products(sums, rows, values + column, latent_width ? latent_width : stride, tokens,
                         reinterpret_cast<const T*>(next) + column * PAGE_TOKENS);
      UNROLLED for (int r = 0; r < ROWS; ++r) {
        UNROLLED for (int v = 0; v < VECTORS; ++v) {
          store(results + r * stride + v * LANES, sums[r][v]);
        }
      }
    }
  }

  // Turns a query's scores from `passed` to `visible` into weights. Returns the share that its
  // earlier sums keep.
  ALWAYS_INLINE float weigh(int q, float* scores, const float* scales, int passed, int visible,
                            int count) {
    Floats peaks = splat(peaks_[q]);
    for (int i = 0; i < count; i += LANES) {
      Floats x = load(scores + i);
      if (SCALED && !layout_.latent_width) x *= load(scales + i);
      if (i + LANES > visible) x = lane_numbers() < visible - i ? x : splat(NEGATIVE_INFINITY);
      if (i < passed) x = lane_numbers() < passed - i ? splat(NEGATIVE_INFINITY) : x;
      store(scores + i, x);
      peaks = greater(peaks, x);
    }
    const float peak = fold(peaks, greater);
    const float kept = peak == peaks_[q] ? 1 : exponential(splat(peaks_[q] - peak))[0];
    Floats masses = masses_[q] * kept;
    for (int i = 0; i < count; i += LANES) {
      const Floats weights = exponential(load(scores + i) - peak);
      masses += weights;
      store(scores + i, SCALED ? weights * load(scales + PAGE_TOKENS + i) : weights);
    }
    peaks_[q] = peak;
    masses_[q] = masses;
    return kept;
  }

  const AttentionTile& tile_;
  const PageLayout layout_;
  float peaks_[QUERY_ROWS];
  Floats masses_[QUERY_ROWS];
  alignas(64) float results_[QUERY_ROWS * MOST_HEAD_DIM];
};

template <class T>
void attend_pages(const AttentionTile& tile) {
  PageAttention<T> attention(tile);
  for (int page = tile.first_page; page < tile.end_page; ++page) attention.add_page(page);
  attention.finish();
}

void attend(const AttentionTile& tile) {
  tile.layout.eight_bit ? attend_pages<int8_t>(tile) : attend_pages<Half>(tile);
}

void delta_step(const DeltaStep& given) {
  constexpr int VECTORS = COLUMN_TILE / LANES;
  const DeltaStep step = given;
  const auto columns_of = [&](int v) { return greater(0, step.columns - v * LANES); };

  Floats recalled[1][VECTORS] = {};
  add_outer_products(recalled, &step.key, step.before, COLUMN_TILE, step.key_dim);
  Floats changes[VECTORS], results[VECTORS] = {};
  UNROLLED for (int v = 0; v < VECTORS; ++v) {
    const Floats value = columns_of(v) ? load(step.value + v * LANES, columns_of(v)) : Floats{};
    changes[v] = (value - recalled[0][v] * step.decay) * step.beta;
  }
  for (int i = 0; i < step.key_dim; ++i) {
    const float key = step.key[i], query = step.query[i];
    UNROLLED for (int v = 0; v < VECTORS; ++v) {
      const int at = i * COLUMN_TILE + v * LANES;
      const Floats state = load(step.before + at) * step.decay + key * changes[v];
      store(step.after + at, state);
      results[v] += query * state;
    }
  }
  UNROLLED for (int v = 0; v < VECTORS; ++v) {
    if (columns_of(v)) store(step.result + v * LANES, results[v], columns_of(v));
  }
}

}  // namespace
}  // namespace headrace
