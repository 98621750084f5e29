#include "assistant.h"

#include <cmath>
#include <numeric>

namespace headrace {

Assistant::Assistant(Runner& runner, std::map<int, Experts> layers, int hidden)
    : runner_(runner), layers_(std::move(layers)), hidden_(hidden), inputs_(MAX_ASSISTS * hidden) {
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
  require(count <= MAX_ASSISTS, "too many assists");
  // Tokens that want the same expert share one pass over its weights.
  int order[MAX_ASSISTS];
  std::iota(order, order + count, 0);
  std::sort(order, order + count, [&](int a, int b) {
    return std::pair(assists[a].expert, a) < std::pair(assists[b].expert, b);
  });

  Matrix halves{};
  halves.columns = hidden_;
  halves.row_bytes = hidden_ * sizeof *inputs;
  halves.data = reinterpret_cast<const uint8_t*>(inputs);
  halves.factor = 1;
  const Table floats{inputs_.data(), count, hidden_};
  for (int i = 0; i < count; ++i) {
    runner_.kernels.find(QuantType::F16)->expand(halves, assists[order[i]].input_row, floats[i]);
  }
  const std::span<Row> rows = runner_.prepare(floats, nullptr, floats);

  jobs_.clear();
  for (int first = 0, end = 0; first < count; first = end) {
    const int expert = assists[order[first]].expert;
    require(expert >= 0 && expert < experts.count(), "no such expert");
    for (; end < count && assists[order[end]].expert == expert; ++end) {
      rows[end].output = outputs + size_t(assists[order[end]].output_row) * hidden_;
    }
    jobs_.push_back({experts.at(expert, parts[order[first]]), rows.subspan(first, end - first)});
  }
  runner_.apply_units(jobs_, 1, false);
}

}  // namespace headrace
