#include "head_matrices.h"

namespace headrace {
namespace {

constexpr int TASK_TOKENS = 32;
constexpr int MOST_STRIPS = MOST_HEAD_DIM / STRIP_WEIGHTS;

// One head of some tokens. The tables start at that head's share of the first token's row.
struct Task {
  const Matrix& matrix;
  int first_row;
  int end_row;
  Table x;
  Table out;
};

void dot_with_rows(const Kernels& kernels, const Task& task) {
  const int columns = task.matrix.columns, strips = divide_up(columns, STRIP_WEIGHTS);
  alignas(64) float floats[TASK_TOKENS][MOST_HEAD_DIM];
  Strip rounded[TASK_TOKENS][MOST_STRIPS];
  Row rows[TASK_TOKENS];
  for (int token = 0; token < task.x.rows; ++token) {
    std::copy_n(task.x[token], columns, floats[token]);
    std::fill(floats[token] + columns, floats[token] + strips * STRIP_WEIGHTS, 0.f);
    kernels.round_inputs(floats[token], strips, rounded[token]);
    rows[token] = {floats[token], rounded[token], task.out[token]};
  }
  const Product product{task.matrix, rows, task.x.rows, -task.first_row, 1, false};
  kernels.find(task.matrix.quant_type)->multiply(product, task.first_row, task.end_row);
}

void sum_of_rows(const Kernels& kernels, const Task& task) {
  const int columns = task.matrix.columns;
  alignas(64) float weights[MOST_HEAD_DIM];
  for (int token = 0; token < task.x.rows; ++token) std::fill_n(task.out[token], columns, 0.f);
  for (int row = task.first_row; row < task.end_row; ++row) {
    kernels.find(task.matrix.quant_type)->expand(task.matrix, row, weights);
    for (int token = 0; token < task.x.rows; ++token) {
      kernels.add_scaled(weights, task.x[token][row - task.first_row], columns, task.out[token]);
    }
  }
}

}  // namespace

void HeadMatrices::multiply(Runner& runner, Table x, Table out) const {
  const int head_rows = stored.outputs / heads;
  require(stored.columns <= MOST_HEAD_DIM && first_row >= 0 && first_row + rows <= head_rows &&
              x.rows == out.rows && x.width / heads >= inputs() && out.width / heads >= outputs(),
          "the heads' matrices do not fit their rows");
  require(!stored.zeros || (head_rows | first_row | rows) % 8 == 0,
          "the heads' matrices share words of zero points");
  runner.pool.run(heads * divide_up(x.rows, TASK_TOKENS), [&](int index) {
    const int head = index % heads, token = index / heads * TASK_TOKENS;
    const int tokens = std::min(TASK_TOKENS, x.rows - token), first = head * head_rows + first_row;
    const auto share = [&](Table whole) {
      return Table{whole[token] + head * (whole.width / heads), tokens, whole.width};
    };
    const Task task{stored, first, first + rows, share(x), share(out)};
    transposed ? sum_of_rows(runner.kernels, task) : dot_with_rows(runner.kernels, task);
  });
}

}  // namespace headrace
