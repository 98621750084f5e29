#include "runner.h"

namespace headrace {
namespace {

// This many tokens' inputs stay in cache while the weights pass.
constexpr int TOKEN_BLOCK = 256;
static_assert(TOKEN_BLOCK <= UNIT_ROWS);

// A task starts by waiting for memory. With fewer threads each reads faster, so the wait costs
// more.
int64_t least_task_products(int threads) { return (1 << 18) / std::min(threads, 8); }

int64_t products_per_output(const Product& product) {
  return int64_t{product.matrix.columns} * product.count;
}

// `gate` is followed by the up product, and both are overwritten.
void activate(const Kernels& kernels, const Unit& unit, float* gate, float* out) {
  const int width = unit.gate.outputs;
  float* up = gate + width;
  if (unit.alternating) {
    for (int i = 0; i < width; ++i) out[i] = gate[2 * i + 1];
    for (int i = 0; i < width; ++i) gate[i] = gate[2 * i];
    up = out;
  }
  if (unit.activation == Activation::SWIGLU_OAI) {
    constexpr float LIMIT = 7, ALPHA = 1.702f;  // g sigmoid(alpha g) = silu(alpha g) / alpha
    for (int i = 0; i < width; ++i) gate[i] = std::min(gate[i], LIMIT) * ALPHA;
    for (int i = 0; i < width; ++i) up[i] = (std::clamp(up[i], -LIMIT, LIMIT) + 1) * (1 / ALPHA);
  }
  const bool is_gelu = unit.activation == Activation::GELU_TANH;
  (is_gelu ? kernels.gelu_gate : kernels.silu_gate)(gate, up, width, out);
}

}  // namespace

void Unit::check(int hidden) const {
  require(gate.columns == hidden && up.columns == hidden && down.outputs == hidden &&
              up.outputs == gate.outputs && down.columns == gate.outputs,
          "a gated unit's matrices do not fit together");
}

std::span<Row> Runner::prepare(Table inputs, const RMSNorm* norm, Table out) {
  require(!norm || int(norm->weights.size()) == inputs.width, "a norm has the wrong width");
  require(out.rows == inputs.rows, "inputs and outputs differ in their number of rows");
  input_rows_.resize(inputs.rows);
  fill_inputs(workspace.inputs, input_rows_, inputs.width, [&](int row, float* floats) {
    if (norm) normalise(*norm, inputs[row], floats);
    else std::copy_n(inputs[row], inputs.width, floats);
    input_rows_[row].output = out[row];
  });
  return input_rows_;
}

void Runner::multiply(std::span<const Product> products) {
  int64_t left = 0;
  for (const Product& product : products) {
    left += products_per_output(product) * product.matrix.outputs;
  }
  // Tasks start long, which streams memory best, and end short, so that the threads end together.
  const int64_t least = least_task_products(pool.threads());
  tasks_.clear();
  for (const Product& whole : products) {
    for (int first_token = 0; first_token < whole.count; first_token += TOKEN_BLOCK) {
      Product product = whole;
      product.rows += first_token;
      product.count = std::min(TOKEN_BLOCK, whole.count - first_token);
      const int64_t per_output = products_per_output(product);
      for (int first = 0, end; first < product.matrix.outputs; first = end) {
        const int64_t wanted = std::max(least, left / (3 * pool.threads() - 2));
        const int64_t tiles = std::max<int64_t>(1, wanted / per_output / OUTPUT_TILE);
        end = int(std::min<int64_t>(product.matrix.outputs, first + tiles * OUTPUT_TILE));
        tasks_.push_back({product, first, end});
        left -= per_output * (end - first);
      }
    }
  }
  pool.run(int(tasks_.size()), [&](int i) {
    const auto& [product, first, end] = tasks_[i];
    kernels.find(product.matrix.quant_type)->multiply(product, first, end);
    for (int row = 0; product.matrix.bias && row < product.count; ++row) {
      float* output = product.rows[row].output + product.offset + first;
      kernels.add_scaled(product.matrix.bias + first, product.scale, end - first, output);
    }
  });
}

void Runner::project(Table inputs, const RMSNorm* norm, std::span<const Matrix> matrices, Table out,
                     float scale, bool accumulate) {
  const std::span<const Row> rows = prepare(inputs, norm, out);
  products_.clear();
  int offset = 0;
  for (const Matrix& matrix : matrices) {
    require(matrix.columns == inputs.width, "a matrix does not fit its inputs");
    products_.push_back({matrix, rows.data(), inputs.rows, offset, scale, accumulate});
    offset += matrix.outputs;
  }
  require(offset == out.width, "matrices do not fit their outputs");
  multiply(products_);
}

void Runner::mlp(Table inputs, const RMSNorm* norm, const Unit& unit, Table out, float scale,
                 bool accumulate) {
  unit.check(inputs.width);
  require(out.width == inputs.width, "a unit does not fit its outputs");
  const UnitJob job{unit, prepare(inputs, norm, out)};
  apply_units({&job, 1}, scale, accumulate);
}

void Runner::normalise(Table inputs, const RMSNorm& norm, Table out) {
  require(int(norm.weights.size()) == inputs.width && out.width == inputs.width &&
              out.rows == inputs.rows,
          "a norm does not fit its rows");
  for_rows(inputs.rows, inputs.width, [&](int row) { normalise(norm, inputs[row], out[row]); });
}

void Runner::add(Table inputs, float scale, Table out) {
  require(out.width == inputs.width && out.rows == inputs.rows, "a sum's terms differ in shape");
  for_rows(inputs.rows, inputs.width,
           [&](int row) { kernels.add_scaled(inputs[row], scale, inputs.width, out[row]); });
}

// A job is cut the same way whichever jobs come with it, so its result never depends on them.
void Runner::apply_units(std::span<const UnitJob> jobs, float scale, bool accumulate,
                         Precision precision) {
  batch_.clear();
  int rows = 0;
  for (const UnitJob& job : jobs) {
    for (size_t first = 0; first < job.rows.size(); first += TOKEN_BLOCK) {
      const int count = int(std::min<size_t>(TOKEN_BLOCK, job.rows.size() - first));
      if (rows + count > UNIT_ROWS) {
        apply_batch(batch_, rows, scale, accumulate, precision);
        batch_.clear();
        rows = 0;
      }
      batch_.push_back({job.unit, job.rows.subspan(first, count)});
      rows += count;
    }
  }
  if (rows) apply_batch(batch_, rows, scale, accumulate, precision);
}

void Runner::apply_batch(std::span<const UnitJob> jobs, int rows, float scale, bool accumulate,
                         Precision precision) {
  const int width = jobs.front().unit.gate.outputs;
  const Table gate_up{workspace.gate_up.as<float>(size_t(rows) * 2 * width), rows, 2 * width};
  first_half_rows_.resize(rows);
  second_half_rows_.resize(rows);

  products_.clear();
  int next = 0;
  for (const auto& [unit, inputs] : jobs) {
    products_.push_back({unit.gate, &first_half_rows_[next], int(inputs.size()), 0, 1, false});
    products_.push_back({unit.up, &first_half_rows_[next], int(inputs.size()), width, 1, false});
    for (const Row& input : inputs) {
      first_half_rows_[next] = {input.floats, input.strips, gate_up[next]};
      second_half_rows_[next++].output = input.output;
    }
  }
  multiply(products_);
  if (precision == Precision::REFINED) refine(first_half_rows_, jobs.front().unit.gate.columns);

  fill_inputs(workspace.unit_inputs, second_half_rows_, width, [&](int row, float* floats) {
    activate(kernels, jobs.front().unit, gate_up[row], floats);
  });

  products_.clear();
  next = 0;
  for (const auto& [unit, inputs] : jobs) {
    const int count = int(inputs.size());
    products_.push_back({unit.down, &second_half_rows_[next], count, 0, scale, accumulate});
    next += count;
  }
  multiply(products_);
  if (precision == Precision::REFINED) refine(second_half_rows_, width);
}

// Adds to the results of `products_`, which were over `rows`, what rounding those rows lost.
void Runner::refine(std::span<const Row> rows, int width) {
  std::erase_if(products_, [&](const Product& product) {
    return !kernels.find(product.matrix.quant_type)->takes_rounded_inputs;
  });
  if (products_.empty()) return;
  remainder_rows_.assign(rows.begin(), rows.end());
  fill_inputs(workspace.remainders, remainder_rows_, width, [&](int row, float* remainders) {
    kernels.rounding_errors(rows[row], width, remainders);
  });
  for (Product& product : products_) {
    product.rows = remainder_rows_.data() + (product.rows - rows.data());
    product.accumulate = true;
    product.matrix.bias = nullptr;
  }
  multiply(products_);
}

}  // namespace headrace
