// A plain loop, for float32 matrices so small that it takes less time than a call to oneDNN does.
#pragma once

#include "kernels/gemm/matrix.h"
#include "microkernels/microkernels.h"

namespace kernelserve {

constexpr const char* kTinyGemmName = "kernelserve:tiny_gemm";

// out[m, n] = x[m, k] * y[k, n]
inline void tiny_gemm(const float* x, Strides x_strides, const float* y, Strides y_strides, Index m,
                      Index k, Index n, Rows<float> out) {
  for (Index row = 0; row < m; ++row) {
    for (Index column = 0; column < n; ++column) {
      float sum = 0;
      for (Index p = 0; p < k; ++p) {
        sum += x[row * x_strides.row + p * x_strides.column] *
               y[p * y_strides.row + column * y_strides.column];
      }
      out.data[row * out.stride + column] = sum;
    }
  }
}

}  // namespace kernelserve
