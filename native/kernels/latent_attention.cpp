#include "latent_attention.h"

namespace headrace {
namespace {

// With one key for all heads, a step has little else to divide among threads. The cuts depend on
// the context's length alone.
int segment_pages(const Span& span) { return divide_up(pages_of(span), MOST_SEGMENTS); }
int segments_of(const Span& span) { return divide_up(pages_of(span), segment_pages(span)); }

PageLayout lay_out(int rank, int width, bool eight_bit) {
  const size_t codes = size_t(PAGE_TOKENS) * width * (eight_bit ? 1 : 2);
  const size_t page = codes + (eight_bit ? 2 * PAGE_TOKENS * sizeof(float) : 0);
  return {rank, rank, eight_bit, 0, codes, page, page, width};
}

}  // namespace

LatentAttention::LatentAttention(LatentShape shape, bool eight_bit, Buffer pages)
    : shape_(std::move(shape)),
      heads_(shape_.absorb.heads),
      rank_(shape_.absorb.outputs()),
      rope_dim_(shape_.rope.dim()),
      width_(rank_ + rope_dim_),
      layout_(lay_out(rank_, width_, eight_bit)),
      pages_(pages) {
  require(heads_ > 0 && shape_.expand.heads == heads_ && shape_.expand.inputs() == rank_ &&
              int(shape_.norm.weights.size()) == rank_ && (rank_ | rope_dim_) % COLUMN_TILE == 0 &&
              std::max(rank_, rope_dim_) <= MOST_HEAD_DIM,
          "a latent attention block's sizes do not fit together");
}

void LatentAttention::check(const Spans& spans, Table queries, Table compressed,
                            Table absorbed) const {
  require(queries.rows == spans.rows && compressed.rows == spans.rows &&
              queries.width == heads_ * (shape_.absorb.inputs() + rope_dim_) &&
              compressed.width == width_ && absorbed.width == heads_ * width_,
          "latent attention's inputs have the wrong shape");
  check_pages(spans, int(pages_.bytes / layout_.page_bytes));
}

void LatentAttention::attend(Runner& runner, const Spans& spans, Table queries, Table compressed,
                             Table absorbed, Table out) {
  check(spans, queries, compressed, absorbed);
  const bool segmented = spans.rows <= SEGMENTED_ROWS;
  tasks_.clear();
  for (const Span& span : spans.all)
    add_tasks(span, 1, heads_, segmented ? segments_of(span) : 1, tasks_);

  shape_.absorb.multiply(runner, queries, absorbed);
  runner.for_rows(spans.rows, absorbed.width, [&](int row) {
    const Span& span = spans.of_row(row);
    append(runner, span, row - span.first_row, queries[row], compressed[row], absorbed[row]);
  });

  // Each head's weighted sum of latents takes the place of its query.
  float* partials =
      segmented ? runner.workspace.partials.as<float>(partial_at(spans.rows, 0, 0)) : nullptr;
  runner.pool.run(int(tasks_.size()),
                  [&](int task) { run(runner.kernels, tasks_[task], absorbed, partials); });
  if (segmented) {
    runner.for_rows(spans.rows * heads_, rank_, [&](int query) {
      const int row = query / heads_, head = query % heads_;
      merge_segments(runner.kernels, partials + partial_at(row, head, 0),
                     segments_of(spans.of_row(row)), rank_ + 1, rank_,
                     {absorbed[row] + head * width_, size_t(rank_)});
    });
  }
  shape_.expand.multiply(runner, absorbed, out);
}

// Completes one token's absorbed queries, and writes its cache entry.
void LatentAttention::append(const Runner& runner, const Span& span, int token,
                             const float* queries, const float* compressed, float* absorbed) const {
  const int position = span.start + token, plain = shape_.absorb.inputs();
  const Rotation rotation(shape_.rope, span.positions(token));
  const auto rotate = [&](const float* from, float* to) {
    std::copy_n(from, rope_dim_, to);
    rotation.apply(to);
  };
  for (int head = 0; head < heads_; ++head) {
    rotate(queries + head * (plain + rope_dim_) + plain, absorbed + head * width_ + rank_);
  }
  for (int i = 0; i < heads_ * width_; ++i) absorbed[i] *= shape_.score_scale;

  float entry[2 * MOST_HEAD_DIM];
  runner.normalise(shape_.norm, compressed, entry);
  rotate(compressed + rank_, entry + rank_);
  const int slot = position % PAGE_TOKENS;
  uint8_t* page = pages_.data + span.pages[position / PAGE_TOKENS] * layout_.page_bytes;
  if (!layout_.eight_bit) {
    runner.kernels.to_halves(entry, width_, reinterpret_cast<uint16_t*>(page) + slot * width_);
    return;
  }
  uint8_t* codes = page + slot * width_;
  float* scales = reinterpret_cast<float*>(page + layout_.scales_offset);
  scales[slot] = round_to_int8(runner.kernels, entry + rank_, rope_dim_, codes + rank_);
  scales[PAGE_TOKENS + slot] = round_to_int8(runner.kernels, entry, rank_, codes);
}

void LatentAttention::run(const Kernels& kernels, const AttentionTask& task, Table absorbed,
                          float* partials) const {
  const Span& span = *task.span;
  Query queries[QUERY_ROWS];
  for (int i = 0; i < task.queries; ++i) {
    const int token = (task.first_query + i) / heads_, head = (task.first_query + i) % heads_;
    const int row = span.first_row + token;
    float* query = absorbed[row] + head * width_;
    float* result = partials ? partials + partial_at(row, head, task.segment) : query;
    queries[i] = {query, 0, span.start + token, result, partials ? result + rank_ : nullptr};
  }
  const int seen_pages = queries[task.queries - 1].position / PAGE_TOKENS + 1;
  const int length = partials ? segment_pages(span) : seen_pages, first = task.segment * length;
  kernels.attend({layout_, pages_.data, span.pages.data(), first,
                  std::min(seen_pages, first + length), queries, task.queries});
}

}  // namespace headrace
