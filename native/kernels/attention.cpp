#include "attention.h"

#include <algorithm>
#include <cstring>

namespace headrace {
namespace {

constexpr int LEAST_SEGMENT_PAGES = 4;
// In pages times the width of a token's queries. A shorter task mostly waits for its first bytes.
constexpr int LEAST_SEGMENT_WORK = 2048;

PageLayout lay_out(const AttentionShape& shape, bool eight_bit) {
  const int value_stride = round_up(shape.head_dim, COLUMN_TILE);
  const size_t column_bytes = PAGE_TOKENS * (eight_bit ? 1 : 2);
  const size_t scales = column_bytes * (shape.head_dim + value_stride);
  const size_t head = scales + (eight_bit ? 2 * PAGE_TOKENS * sizeof(float) : 0);
  return {shape.head_dim, value_stride,         eight_bit, column_bytes * shape.head_dim, scales,
          head,           head * shape.kv_heads};
}

// A segment's result is followed by the log of its mass.
int partial_floats(const PageLayout& layout) { return layout.value_stride + 2; }

}  // namespace

Attention::Attention(AttentionShape shape, bool eight_bit, Buffer pages)
    : shape_(std::move(shape)),
      layout_(lay_out(shape_, eight_bit)),
      pages_(pages.data),
      page_count_(int(pages.bytes / layout_.page_bytes)) {
  const auto fits = [&](const std::optional<RMSNorm>& norm) {
    return !norm || int(norm->weights.size()) == shape_.head_dim;
  };
  require(shape_.head_dim <= MOST_HEAD_DIM, "attention heads are wider than 512");
  require(shape_.kv_heads > 0 && shape_.heads % shape_.kv_heads == 0 && fits(shape_.query_norm) &&
              fits(shape_.key_norm) && shape_.rope.dim() <= shape_.head_dim,
          "an attention block's sizes do not fit together");
  require(shape_.sinks.empty() || int(shape_.sinks.size()) == shape_.heads, "heads lack sinks");
  if (shape_.normalises_values) {
    value_norm_ = {std::vector(shape_.head_dim, 1.f), shape_.key_norm.value().epsilon};
  }
}

// A few rows make too few tasks, so a long context is also cut into segments. The cuts depend on
// its length alone, never on the number of threads.
int Attention::segment_pages(const Span& span) const {
  const int width = shape_.heads / shape_.kv_heads * shape_.head_dim;
  return std::max({LEAST_SEGMENT_PAGES, LEAST_SEGMENT_WORK / width,
                   divide_up(pages_of(span) - first_page(span), MOST_SEGMENTS)});
}

int Attention::segments_of(const Span& span) const {
  return divide_up(pages_of(span) - first_page(span), segment_pages(span));
}

// The spans with the pages of their slots' rings.
const Spans& Attention::in_rings(const Spans& spans) {
  ringed_ = spans;
  for (Span& span : ringed_.all) {
    require(shape_.window + span.length <= shape_.ring_pages * PAGE_TOKENS,
            "a span is too long for its ring");
    span.pages.assign(pages_of(span), 0);
    for (int page = first_page(span); page < pages_of(span); ++page) {
      span.pages[page] = span.state * shape_.ring_pages + page % shape_.ring_pages;
    }
  }
  return ringed_;
}

void Attention::check(const Spans& spans, Table projected, Table out) const {
  const int appended = shape_.appends ? 2 * shape_.kv_heads * shape_.head_dim : 0;
  require(projected.rows == spans.rows && out.rows == spans.rows &&
              projected.width == shape_.heads * query_stride() + appended &&
              out.width == shape_.heads * shape_.head_dim,
          "attention's inputs or outputs have the wrong shape");
  check_pages(spans, page_count_);
}

void Attention::attend(Runner& runner, const Spans& given, Table projected, Table out) {
  const Spans& spans = shape_.ring_pages ? in_rings(given) : given;
  check(spans, projected, out);
  const bool segmented = spans.rows <= SEGMENTED_ROWS;
  const int group = shape_.heads / shape_.kv_heads;
  tasks_.clear();
  for (const Span& span : spans.all) {
    add_tasks(span, shape_.kv_heads, group, segmented ? segments_of(span) : 1, tasks_);
  }
  append(runner, spans, projected);

  Table results = out;
  if (segmented) {
    results.width = shape_.heads * MOST_SEGMENTS * partial_floats(layout_);
    results.data = runner.workspace.partials.as<float>(size_t(spans.rows) * results.width);
  }
  const Kernels& kernels = runner.kernels;
  runner.pool.run(int(tasks_.size()),
                  [&](int task) { run(kernels, tasks_[task], segmented, projected, results); });

  if (!segmented && !shape_.gated) return;
  runner.for_rows(spans.rows, out.width, [&](int row) {
    for (int head = 0; head < shape_.heads; ++head) {
      float* result = out[row] + head * shape_.head_dim;
      if (segmented) {
        const float* partials = results[row] + head * MOST_SEGMENTS * partial_floats(layout_);
        merge_segments(kernels, partials, segments_of(spans.of_row(row)), partial_floats(layout_),
                       layout_.value_stride, {result, size_t(shape_.head_dim)});
      }
      const float* gate = projected[row] + head * query_stride() + shape_.head_dim;
      if (shape_.gated) kernels.sigmoid_gate(gate, result, shape_.head_dim, result);
    }
  });
}

void Attention::append(Runner& runner, const Spans& spans, Table projected) const {
  // Neighbouring tokens' keys share cache lines, so a thread takes many rows together.
  runner.for_rows(spans.rows, 128, [&](int row) {
    const Span& span = spans.of_row(row);
    append_token(runner, span, row - span.first_row, projected[row]);
  });
}

void Attention::append_token(const Runner& runner, const Span& span, int token,
                             float* projected) const {
  const int position = span.start + token, dim = shape_.head_dim;
  const Rotation rotation(shape_.rope, span.positions(token));
  const auto orient = [&](float* head, const std::optional<RMSNorm>& norm) {
    if (norm) runner.normalise(*norm, head, head);
    rotation.apply(head);
  };

  for (int head = 0; head < shape_.heads; ++head) {
    float* query = projected + head * query_stride();
    orient(query, shape_.query_norm);
    for (int i = 0; i < dim; ++i) query[i] *= shape_.score_scale;
  }
  if (!shape_.appends) return;
  const int slot = position % PAGE_TOKENS, element = layout_.eight_bit ? 1 : 2;
  uint8_t* page = pages_ + span.pages[position / PAGE_TOKENS] * layout_.page_bytes;
  for (int head = 0; head < shape_.kv_heads; ++head, page += layout_.head_bytes) {
    float* key = projected + shape_.heads * query_stride() + head * dim;
    orient(key, shape_.key_norm);
    float* value = key + shape_.kv_heads * dim;
    if (value_norm_) runner.normalise(*value_norm_, value, value);
    float scales[2] = {};
    store(runner.kernels, key, page + slot * element, PAGE_TOKENS, &scales[0]);
    store(runner.kernels, value,
          page + layout_.values_offset + slot * layout_.value_stride * element, 1, &scales[1]);
    if (!layout_.eight_bit) continue;
    float* stored_scales = reinterpret_cast<float*>(page + layout_.scales_offset);
    stored_scales[slot] = scales[0];
    stored_scales[PAGE_TOKENS + slot] = scales[1];
  }
}

// Writes one head's key or value with `stride` elements between its dimensions.
void Attention::store(const Kernels& kernels, const float* values, uint8_t* at, size_t stride,
                      float* scale) const {
  const int dim = shape_.head_dim;
  if (layout_.eight_bit) {
    *scale = round_to_int8(kernels, values, dim, at, stride);
    return;
  }
  uint16_t halves[MOST_HEAD_DIM];
  kernels.to_halves(values, dim, halves);
  for (int i = 0; i < dim; ++i) std::memcpy(at + 2 * i * stride, &halves[i], 2);
}

void Attention::run(const Kernels& kernels, const AttentionTask& task, bool segmented,
                    Table projected, Table results) const {
  const Span& span = *task.span;
  const int group = shape_.heads / shape_.kv_heads;
  Query queries[QUERY_ROWS];
  for (int i = 0; i < task.queries; ++i) {
    const int token = (task.first_query + i) / group, row = span.first_row + token;
    const int head = task.kv_head * group + (task.first_query + i) % group;
    const int partial = (head * MOST_SEGMENTS + task.segment) * partial_floats(layout_);
    float* result = results[row] + (segmented ? partial : head * shape_.head_dim);
    const int position = span.start + token;
    queries[i] = {projected[row] + head * query_stride(), first_seen(position), position, result,
                  segmented ? result + layout_.value_stride : nullptr};
    if (!shape_.sinks.empty() && task.segment == 0) queries[i].sink = &shape_.sinks[head];
  }
  const int seen_pages = queries[task.queries - 1].position / PAGE_TOKENS + 1;
  const int length = segmented ? segment_pages(span) : seen_pages;
  const int first = segmented ? first_page(span) + task.segment * length
                              : queries[0].first_position / PAGE_TOKENS;
  kernels.attend({layout_, pages_ + task.kv_head * layout_.head_bytes, span.pages.data(), first,
                  std::min(seen_pages, first + length), queries, task.queries});
}

}  // namespace headrace
