#pragma once

#include <span>

#include "kernels.h"

namespace headrace {

// `grid` is row-major, with rows of `width` values.
Codebook make_codebook(std::span<const int8_t> grid, int width);

// Throws unless the kernels can read a matrix of this encoding, shape and scales.
void check_matrix(const Matrix& matrix);

// Rows of F16 that follow each other.
Matrix matrix_of_halves(const uint16_t* data, int rows, int columns);

}  // namespace headrace
