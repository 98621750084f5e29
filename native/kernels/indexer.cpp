#include "indexer.h"

#include <cstring>
#include <functional>
#include <numeric>

#include "matrix.h"
#include "paged.h"

namespace headrace {
namespace {

constexpr int TASK_PAGES = 32;
constexpr int START_HALVES = 8;

}  // namespace

Indexer::Indexer(IndexerShape shape, Buffer pages)
    : shape_(std::move(shape)), dim_(int(shape_.key_norm.weights.size())) {
  require(shape_.heads <= MOST_INDEX_HEADS && dim_ > 0 && dim_ <= MOST_HEAD_DIM &&
              int(shape_.query_norm.weights.size()) == dim_ && shape_.top_blocks > 0 &&
              shape_.rope.dim() <= dim_ && shape_.block > 0 && PAGE_TOKENS % shape_.block == 0,
          "an indexer's sizes do not fit together");
  page_halves_ = size_t(PAGE_TOKENS + page_blocks()) * dim_ + page_blocks() * START_HALVES;
  page_count_ = int(pages.bytes / sizeof(uint16_t) / page_halves_);
  pages_ = pages.as<uint16_t>(page_count_ * page_halves_);
}

uint16_t* Indexer::key(const Token& token, int page, int row) const {
  return pages_ + token.span->pages[page] * page_halves_ + row * dim_;
}

uint16_t* Indexer::start_of_block(const Token& token) const {
  return key(token, token.position / PAGE_TOKENS, PAGE_TOKENS + page_blocks()) +
         token.position % PAGE_TOKENS / shape_.block * START_HALVES;
}

void Indexer::choose(Runner& runner, const Spans& spans, Table projected, Table chosen) const {
  require(projected.rows == spans.rows && chosen.rows == spans.rows &&
              projected.width == (shape_.heads + 1) * dim_ && chosen.width == shape_.top_blocks + 1,
          "an indexer's inputs or outputs have the wrong shape");
  check_pages(spans, page_count_);
  std::vector<Token> tokens;
  int most_pages = 0;
  for (const Span& span : spans.all) {
    most_pages = std::max(most_pages, pages_of(span));
    for (int i = 0; i < span.length; ++i) tokens.push_back({&span, span.start + i});
  }

  runner.for_rows(spans.rows, projected.width, [&](int row) {
    const Token& token = tokens[row];
    const Positions positions = token.span->positions(row - token.span->first_row);
    const Rotation rotation(shape_.rope, positions);
    float* head = projected[row];
    for (int i = 0; i < shape_.heads; ++i, head += dim_) {
      runner.normalise(shape_.query_norm, head, head);
      rotation.apply(head);
    }
    if (token.position % shape_.block == 0) {
      std::fill_n(start_of_block(token), START_HALVES, 0);
      std::memcpy(start_of_block(token), &positions, sizeof(positions));
    }
    uint16_t* stored = key(token, token.position / PAGE_TOKENS, token.position % PAGE_TOKENS);
    runner.kernels.to_halves(head, dim_, stored);
  });
  runner.for_rows(spans.rows, dim_, [&](int row) {
    if ((tokens[row].position + 1) % shape_.block == 0) finish_block(runner, tokens[row]);
  });

  // Each row's scores are followed by room to rank them in.
  const int blocks = most_pages * page_blocks(), parts = divide_up(most_pages, TASK_PAGES);
  for (int first = 0; first < spans.rows; first += SEGMENTED_ROWS) {
    const int rows = std::min(SEGMENTED_ROWS, spans.rows - first);
    const Table scores{runner.workspace.partials.as<float>(size_t(2) * rows * blocks), rows,
                       2 * blocks};
    runner.pool.run(rows * parts, [&](int task) {
      const int row = task % rows;
      score(runner.kernels, tokens[first + row], projected[first + row], task / rows * TASK_PAGES,
            scores[row]);
    });
    runner.for_rows(rows, blocks, [&](int row) {
      select(finished(tokens[first + row]), scores[row], scores[row] + blocks, chosen[first + row]);
    });
  }
}

void Indexer::finish_block(const Runner& runner, const Token& last) const {
  const Kernels& kernels = runner.kernels;
  const int first = last.position + 1 - shape_.block;
  const int page = first / PAGE_TOKENS, slot = first % PAGE_TOKENS;
  const Matrix stored = matrix_of_halves(key(last, page, slot), shape_.block, dim_);
  float one[MOST_HEAD_DIM], mean[MOST_HEAD_DIM] = {};
  for (int i = 0; i < shape_.block; ++i) {
    kernels.find(QuantType::F16)->expand(stored, i, one);
    kernels.add_scaled(one, 1.f / shape_.block, dim_, mean);
  }
  runner.normalise(shape_.key_norm, mean, mean);
  Positions positions;
  std::memcpy(&positions, start_of_block(last), sizeof(positions));
  Rotation(shape_.rope, positions).apply(mean);
  kernels.to_halves(mean, dim_, key(last, page, PAGE_TOKENS + slot / shape_.block));
}

// The finished blocks of TASK_PAGES pages, unless the token takes them all anyway.
void Indexer::score(const Kernels& kernels, const Token& token, const float* queries,
                    int first_page, float* scores) const {
  const int end = std::min(finished(token), (first_page + TASK_PAGES) * page_blocks());
  if (finished(token) <= shape_.top_blocks) return;
  alignas(64) float padded[MOST_INDEX_HEADS][MOST_HEAD_DIM];
  float products[MOST_INDEX_HEADS][PAGE_TOKENS];
  Row rows[MOST_INDEX_HEADS];
  for (int head = 0; head < shape_.heads; ++head) {
    std::fill(std::copy_n(queries + head * dim_, dim_, padded[head]), std::end(padded[head]), 0.f);
    rows[head] = {padded[head], nullptr, products[head]};
  }
  const auto multiply = kernels.find(QuantType::F16)->multiply;
  for (int first = first_page * page_blocks(); first < end; first += page_blocks()) {
    const int count = std::min(page_blocks(), end - first);
    const Matrix blocks =
        matrix_of_halves(key(token, first / page_blocks(), PAGE_TOKENS), count, dim_);
    multiply({blocks, rows, shape_.heads, 0, 1, false}, 0, count);
    std::fill_n(scores + first, count, 0.f);
    for (int head = 0; head < shape_.heads; ++head) {
      // This also makes NaN zero, which keeps the scores in an order.
      for (int i = 0; i < count; ++i) scores[first + i] += std::max(0.f, products[head][i]);
    }
  }
}

void Indexer::select(int finished, const float* scores, float* spare, float* chosen) const {
  const int top = shape_.top_blocks;
  if (finished <= top) return std::iota(chosen, chosen + top + 1, 0.f);
  std::copy_n(scores, finished, spare);
  std::nth_element(spare, spare + top - 1, spare + finished, std::greater());
  const float least = spare[top - 1];
  auto ties = std::count(spare, spare + top, least);
  for (int block = 0; block < finished; ++block) {
    if (scores[block] > least || (scores[block] == least && ties-- > 0)) *chosen++ = float(block);
  }
  *chosen = float(finished);
}

}  // namespace headrace
