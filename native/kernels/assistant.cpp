#include "assistant.h"

#include <cmath>
#include <numeric>

#include "matrix.h"

namespace headrace {

Assistant::Assistant(Runner& runner, std::map<int, Experts> layers, int hidden)
    : runner_(runner), layers_(std::move(layers)), hidden_(hidden) {
  for (const auto& [layer, experts] : layers_) experts.shape.check(hidden);
  computer_.context = this;
  computer_.apply = [](void* context, int layer, const Assist* assists, int count,
                       const unsigned long long (*parts)[MAX_PARTS], const unsigned short* inputs,
                       float* outputs) {
    Assistant& self = *static_cast<Assistant*>(context);
    try {
      self.apply(layer, {assists, size_t(count)}, parts, inputs, outputs);
    } catch (const std::exception&) {
      // The caller is a native thread that cannot raise; non-finite logits fail the request.
      for (int i = 0; i < count; ++i) {
        std::fill_n(outputs + size_t(assists[i].output_row) * self.hidden_, self.hidden_, NAN);
      }
    }
  };
}

void Assistant::apply(int layer, std::span<const Assist> assists,
                      const unsigned long long (*parts)[MAX_PARTS], const unsigned short* inputs,
                      float* outputs) {
  const Experts& experts = layers_.at(layer);
  const int count = int(assists.size());
  // Tokens that want the same expert share one pass over its weights.
  order_.resize(count);
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, {}, [&](int i) { return std::pair(assists[i].expert, i); });

  const auto widen = runner_.kernels.find(QuantType::F16)->expand;

  // An expert's rows are cut the same way whichever others come with them.
  for (int start = 0, end = 0; start < count; start = end) {
    jobs_.clear();
    while (end < count) {
      const int expert = assists[order_[end]].expert;
      require(expert >= 0 && expert < experts.count(), "no such expert");
      int rows = 1;
      while (rows < ROWS && end + rows < count && assists[order_[end + rows]].expert == expert)
        ++rows;
      if (end + rows - start > ROWS) break;
      jobs_.push_back(
          {experts.at(expert, parts[order_[end]]), {&rows_[end - start], size_t(rows)}});
      end += rows;
    }
    const std::span<Row> rows(rows_, end - start);
    runner_.fill_inputs(runner_.workspace.inputs, rows, hidden_, [&](int row, float* floats) {
      const Assist& assist = assists[order_[start + row]];
      widen(matrix_of_halves(inputs + size_t(assist.input_row) * hidden_, 1, hidden_), 0, floats);
      rows[row].output = outputs + size_t(assist.output_row) * hidden_;
    });
    runner_.apply_units(jobs_, 1, false);
  }
}

}  // namespace headrace
