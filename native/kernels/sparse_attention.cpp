// Attention to listed blocks of tokens. They are gathered into pages, for the dense kernel to read.
#include <cmath>
#include <cstring>

#include "attention.h"

namespace headrace {
namespace {

// In one task. A step has too few rows to share out, so its tasks take few heads.
constexpr int FEW_HEADS = 4, MOST_HEADS = 16;
constexpr size_t MOST_HEAD_BYTES = 2 * PAGE_TOKENS * MOST_HEAD_DIM * sizeof(uint16_t);

template <size_t BYTES>
void copy_columns(const uint8_t* from, int rows, size_t stride, uint8_t* to) {
  for (int row = 0; row < rows; ++row) std::memcpy(to + row * stride, from + row * stride, BYTES);
}

// Copies `count` tokens between one head's shares of two pages.
void copy_tokens(const PageLayout& layout, const uint8_t* from, int from_slot, int count,
                 uint8_t* to, int to_slot) {
  const size_t element = layout.eight_bit ? 1 : 2, stride = PAGE_TOKENS * element;
  for (size_t done = 0, bytes; done < count * element; done += bytes) {
    const size_t left = count * element - done;
    bytes = left >= 8 ? 8 : left >= 4 ? 4 : 1;
    const auto copy = bytes == 8 ? copy_columns<8> : bytes == 4 ? copy_columns<4> : copy_columns<1>;
    copy(from + from_slot * element + done, layout.head_dim, stride, to + to_slot * element + done);
  }
  const auto copy_rows = [&](size_t offset, size_t bytes) {
    std::memcpy(to + offset + to_slot * bytes, from + offset + from_slot * bytes, count * bytes);
  };
  copy_rows(layout.values_offset, layout.value_stride * element);
  if (!layout.eight_bit) return;
  copy_rows(layout.scales_offset, sizeof(float));
  copy_rows(layout.scales_offset + PAGE_TOKENS * sizeof(float), sizeof(float));
}

// Adds the results of one more page to those of the pages before.
void merge_page(const Query& page, int dim, float* result, float& log_mass) {
  const float peak = std::max(log_mass, *page.log_mass);
  const float old_mass = std::exp(log_mass - peak), new_mass = std::exp(*page.log_mass - peak);
  const float mass = old_mass + new_mass, kept = old_mass / mass, added = new_mass / mass;
  for (int i = 0; i < dim; ++i) result[i] = kept * result[i] + added * page.result[i];
  log_mass = peak + std::log(mass);
}

}  // namespace

void Attention::attend_blocks(Runner& runner, const Spans& spans, Table projected, Table chosen,
                              int block, Table out) {
  check(spans, projected, out);
  require(chosen.rows == spans.rows && chosen.width > 0 && block > 0 && PAGE_TOKENS % block == 0 &&
              !shape_.window && shape_.sinks.empty(),
          "sparse attention's blocks do not fit it");
  append(runner, spans, projected);

  const Kernels& kernels = runner.kernels;
  const int dim = shape_.head_dim, group = shape_.heads / shape_.kv_heads;
  const int together =
      spans.rows * shape_.kv_heads < runner.pool.threads() ? FEW_HEADS : MOST_HEADS;
  const int parts = divide_up(group, together);
  runner.pool.run(spans.rows * shape_.kv_heads * parts, [&](int task) {
    const int row = task / parts / shape_.kv_heads, kv_head = task / parts % shape_.kv_heads;
    const int skipped = task % parts * together, heads = std::min(together, group - skipped);
    const int first_head = kv_head * group + skipped;
    const Span& span = spans.of_row(row);
    const int length = span.start + row - span.first_row + 1;
    const int seen = std::min(length / block, chosen.width - 1) * block + length % block;
    const float* own_queries = projected[row] + first_head * query_stride();
    float* results = out[row] + first_head * dim;

    alignas(64) uint8_t gathered[MOST_HEAD_BYTES];
    float of_page[MOST_HEADS][MOST_HEAD_DIM], page_masses[MOST_HEADS], log_masses[MOST_HEADS];
    Query queries[MOST_HEADS];
    std::memset(gathered, 0, layout_.head_bytes);
    std::fill_n(results, heads * dim, 0.f);
    std::fill_n(log_masses, heads, -INFINITY);
    for (int first = 0; first < seen; first += PAGE_TOKENS) {
      const int count = std::min(PAGE_TOKENS, seen - first), only_page = 0;
      for (int slot = 0; slot < count; slot += block) {
        const int number =
            std::clamp(int(chosen[row][(first + slot) / block]), 0, (length - 1) / block);
        const uint8_t* page =
            pages_ + span.pages[number * block / PAGE_TOKENS] * layout_.page_bytes;
        copy_tokens(layout_, page + kv_head * layout_.head_bytes, number * block % PAGE_TOKENS,
                    std::min(block, count - slot), gathered, slot);
      }
      for (int i = 0; i < heads; ++i) {
        queries[i] = {own_queries + i * query_stride(), 0, count - 1, of_page[i], &page_masses[i]};
      }
      kernels.attend({layout_, gathered, &only_page, 0, 1, queries, heads});
      for (int i = 0; i < heads; ++i) merge_page(queries[i], dim, results + i * dim, log_masses[i]);
    }
    for (int i = 0; i < heads && shape_.gated; ++i) {
      float* result = results + i * dim;
      kernels.sigmoid_gate(own_queries + i * query_stride() + dim, result, dim, result);
    }
  });
}

}  // namespace headrace
