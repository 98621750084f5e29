#include "matrix.h"

#include <bit>
#include <set>

#include "runner.h"
#include "variants.h"

namespace headrace {
namespace {

bool is_float(QuantType type) {
  return type == QuantType::F32 || type == QuantType::F16 || type == QuantType::BF16;
}

bool has_scales(const Matrix& matrix, QuantType type, int columns) {
  return matrix.scales && matrix.scale_type == type && matrix.tile_rows == 1 &&
         matrix.tile_columns == columns;
}

void check_groups(const Matrix& matrix) {
  const int group = matrix.tile_columns;
  require(matrix.scales && is_float(matrix.scale_type) && matrix.tile_rows == 1 &&
              group % RUN_WEIGHTS == 0 &&
              (group == matrix.columns || std::has_single_bit(unsigned(group))),
          "it needs a float scale for each row, or for every 32, 64, 128 or more weights");
}

}  // namespace

Codebook make_codebook(std::span<const int8_t> grid, int width) {
  require((width == 4 || width == 8) && grid.size() <= size_t(width) * Codebook::MOST_ROWS,
          "a codebook has the wrong shape");
  const std::set<int> levels(grid.begin(), grid.end());
  const int bits = 16 / width;
  require(!levels.empty() && levels.size() <= 1u << bits, "a codebook has too many values");
  const int floor = std::min(0, *levels.begin());
  Codebook book{};
  std::ranges::transform(levels, book.levels, [&](int level) { return level - floor; });
  for (size_t i = 0; i < grid.size(); ++i) {
    book.rows[i] = grid[i] - floor;
    const int number = int(std::distance(levels.begin(), levels.find(grid[i])));
    book.packed[i / width] |= number << (i % 2 * 8 + i % width / 2 * bits);
  }
  return book;
}

Matrix matrix_of_halves(const uint16_t* data, int rows, int columns) {
  Matrix matrix{};
  matrix.quant_type = QuantType::F16;
  matrix.outputs = rows;
  matrix.columns = matrix.tile_columns = columns;
  matrix.row_bytes = columns * sizeof *data;
  matrix.data = reinterpret_cast<const uint8_t*>(data);
  matrix.tile_rows = 1;
  matrix.factor = 1;
  return matrix;
}

void check_matrix(const Matrix& matrix) {
  require(supported_variants().back()->find(matrix.quant_type), "there is no kernel for it");
  require(
      matrix.outputs > 0 && matrix.columns > 0 && matrix.tile_rows > 0 && matrix.tile_columns > 0,
      "it is empty");
  switch (matrix.quant_type) {
    case QuantType::NVFP4:
      return require(has_scales(matrix, QuantType::FP8, 16),
                     "it needs one FP8 scale for every 16 weights");
    case QuantType::FP4:
      return require(has_scales(matrix, QuantType::E8M0, 32),
                     "it needs one E8M0 scale for every 32 weights");
    case QuantType::FP8:
      return require(
          !matrix.scales ||
              ((is_float(matrix.scale_type) || matrix.scale_type == QuantType::E8M0) &&
               (matrix.tile_columns == matrix.columns || matrix.tile_columns % RUN_WEIGHTS == 0)),
          "its scales must be floats that cover whole rows or multiples of 32 columns");
    case QuantType::GPTQ4:
    case QuantType::GPTQ8:
    case QuantType::AWQ4:
      require(matrix.zeros && matrix.outputs % 8 == 0, "it needs zero points, and rows in eights");
      [[fallthrough]];
    case QuantType::INT4:
    case QuantType::INT8:
    case QuantType::UINT8: return check_groups(matrix);
    default: return require(!matrix.scales, "its scales must be inside its blocks");
  }
}

}  // namespace headrace
