#include "embedding.h"

#include <unistd.h>

#include <cerrno>

namespace headrace {
namespace {

int read_fully(int file, int64_t offset, std::span<uint8_t> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pread(file, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return count < 0 ? errno : -1;
    bytes = bytes.subspan(count);
    offset += count;
  }
  return 0;
}

// The matrix of just row `id`, whose codes are at `data`.
Matrix one_row(Matrix matrix, int id, const uint8_t* data) {
  matrix.data = data;
  if (matrix.scales) {
    const QuantType stored = matrix.scale_type;
    const bool is_byte = stored == QuantType::FP8 || stored == QuantType::E8M0;
    const size_t scale_bytes = stored == QuantType::F32 ? 4 : is_byte ? 1 : 2;
    const size_t across = divide_up(matrix.columns, matrix.tile_columns);
    matrix.scales += id / matrix.tile_rows * across * scale_bytes;
  }
  return matrix;
}

}  // namespace

int read_rows(Runner& runner, const Matrix& matrix, int file, int64_t offset,
              std::span<const int> ids, Table out) {
  const auto exists = [&](int id) { return id >= 0 && id < matrix.outputs; };
  require(std::all_of(ids.begin(), ids.end(), exists), "a token id is outside the vocabulary");
  require(out.rows == int(ids.size()) && out.width == matrix.columns, "rows have the wrong shape");
  require(!matrix.zeros, "rows with zero points cannot be read alone");
  const auto expand = runner.kernels.find(matrix.quant_type)->expand;
  const int threads = std::min(runner.pool.threads(), out.rows);
  std::vector<uint8_t> stored(threads * matrix.row_bytes);
  std::atomic<int> next{0}, failure{0};
  runner.pool.run(threads, [&](int thread) {
    const auto bytes = std::span(stored).subspan(thread * matrix.row_bytes, matrix.row_bytes);
    for (int row; !failure && (row = next++) < out.rows;) {
      if (const int error = read_fully(file, offset + ids[row] * matrix.row_bytes, bytes)) {
        failure = error;
      } else {
        expand(one_row(matrix, ids[row], bytes.data()), 0, out[row]);
      }
    }
  });
  return failure;
}

}  // namespace headrace
