// Copies between strided matrices.
#pragma once

#include "core/dtype.h"

namespace kernelserve {

// In elements.
struct Strides {
  Index row, column;
};

// Both sides have the source's dtype.
void copy_matrix(Source from, Strides from_strides, void* to, Strides to_strides, Index rows,
                 Index columns);

// Also converts, into rows that are `to_stride` apart.
void convert_matrix(Source from, Strides strides, Target to, Index to_stride, Index rows,
                    Index columns);

}  // namespace kernelserve
