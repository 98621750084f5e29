#pragma once

#include "kernels.h"

namespace headrace {

// Throws unless the kernels can read a matrix of this encoding, shape and scales.
void check_matrix(const Matrix& matrix);

}  // namespace headrace
