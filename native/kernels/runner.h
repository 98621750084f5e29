// The threads and buffers that all operations share, and the operations on dense matrices.
#pragma once

#include <algorithm>
#include <span>
#include <stdexcept>
#include <vector>

#include "kernels.h"
#include "pool.h"

namespace headrace {

// Checks what Python passes in, before any of it reaches a kernel.
inline void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

constexpr int divide_up(int count, int part) { return (count + part - 1) / part; }
constexpr int round_up(int count, int multiple) { return divide_up(count, multiple) * multiple; }

// A row-major array that Python owns.
struct Table {
  float* data;
  int rows;
  int width;

  float* operator[](int row) const { return data + size_t(row) * width; }
};

// Memory that Python owns, aligned to a cache line.
struct Buffer {
  uint8_t* data;
  size_t bytes;

  template <class T>
  T* as(size_t count) const {
    require(count * sizeof(T) <= bytes, "the batch is larger than the workspace was planned for");
    return reinterpret_cast<T*>(data);
  }
};

struct Workspace {
  Buffer inputs, unit_inputs, gate_up, router, expert_outputs, partials, remainders;
};

struct RMSNorm {
  std::vector<float> weights;
  float epsilon;
};

enum class Activation { SILU, GELU_TANH, SWIGLU_OAI };

// down(activation(gate(x)) * up(x))
struct Unit {
  Matrix gate, up, down;
  Activation activation;
  bool alternating = false;  // as in layers/ops.py

  void check(int hidden) const;
};

struct UnitJob {
  Unit unit;
  std::span<const Row> rows;
};

// How inputs meet integer weights: rounded to 8 bits, or followed by what that rounding lost.
enum class Precision { ROUNDED, REFINED };

class Runner {
 public:
  Runner(const Kernels& kernels, int threads, const Workspace& workspace)
      : kernels(kernels), workspace(workspace), pool(threads) {}

  // out = scale * the matrices' results side by side, or += when accumulating.
  void project(Table inputs, const RMSNorm* norm, std::span<const Matrix> matrices, Table out,
               float scale, bool accumulate);

  // The same for one unit. `out` may be `inputs`.
  void mlp(Table inputs, const RMSNorm* norm, const Unit& unit, Table out, float scale,
           bool accumulate);

  void normalise(Table inputs, const RMSNorm& norm, Table out);

  // out += scale * inputs
  void add(Table inputs, float scale, Table out);

  // The table's rows as inputs of products, normalised if there is a norm. Row i's result goes to
  // out[i]. They last until the next call.
  std::span<Row> prepare(Table inputs, const RMSNorm* norm, Table out);

  // Gives the rows their inputs, in `buffer`: what fill(row, floats) writes, and that rounded.
  template <class Fill>
  void fill_inputs(Buffer buffer, std::span<Row> rows, int width, const Fill& fill);

  void multiply(std::span<const Product> products);

  // The jobs' units have one shape.
  void apply_units(std::span<const UnitJob> jobs, float scale, bool accumulate,
                   Precision precision = Precision::ROUNDED);

  // Calls body(row) for each row, on as many threads as rows of this width are worth.
  template <class Body>
  void for_rows(int rows, int width, const Body& body) {
    const int together = divide_up(LEAST_TASK_FLOATS, width);
    pool.run(divide_up(rows, together), [&](int task) {
      for (int row = task * together; row < std::min(rows, (task + 1) * together); ++row) body(row);
    });
  }

  void normalise(const RMSNorm& norm, const float* values, float* out) const {
    kernels.normalise(values, norm.weights.data(), int(norm.weights.size()), norm.epsilon, out);
  }

  const Kernels& kernels;
  const Workspace workspace;
  Pool pool;

 private:
  static constexpr int LEAST_TASK_FLOATS = 4096;

  struct Task {
    Product product;
    int first_output;
    int end_output;
  };

  void apply_batch(std::span<const UnitJob> jobs, int rows, float scale, bool accumulate,
                   Precision precision);
  void refine(std::span<const Row> rows, int width);

  // Kept between calls only for their capacity.
  std::vector<Row> input_rows_, first_half_rows_, second_half_rows_, remainder_rows_;
  std::vector<Product> products_;
  std::vector<UnitJob> batch_;
  std::vector<Task> tasks_;
};

template <class Fill>
void Runner::fill_inputs(Buffer buffer, std::span<Row> rows, int width, const Fill& fill) {
  const int strips = divide_up(width, STRIP_WEIGHTS), padded = strips * STRIP_WEIGHTS;
  const size_t rounded_bytes = strips * sizeof(Strip), float_bytes = padded * sizeof(float);
  uint8_t* rounded_rows = buffer.as<uint8_t>(rows.size() * (rounded_bytes + float_bytes));
  uint8_t* float_rows = rounded_rows + rows.size() * rounded_bytes;
  for_rows(int(rows.size()), width, [&](int row) {
    float* floats = reinterpret_cast<float*>(float_rows + row * float_bytes);
    Strip* rounded = reinterpret_cast<Strip*>(rounded_rows + row * rounded_bytes);
    fill(row, floats);
    std::fill(floats + width, floats + padded, 0.f);
    kernels.round_inputs(floats, strips, rounded);
    rows[row].floats = floats;
    rows[row].strips = rounded;
  });
}

}  // namespace headrace
