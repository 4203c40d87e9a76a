// oneDNN's BLAS-style GEMMs. They read operands where they lie, and generate no code for a new
// shape.
#pragma once

#include "microkernels/microkernels.h"

namespace kernelserve {

struct BlasMatrix {
  const float* data;
  Index stride;
  bool transposed = false;

  BlasMatrix flipped() const { return {data, stride, !transposed}; }
};

// out[m, n] = alpha * x[m, k] * y[k, n] + beta * out
void sgemm(BlasMatrix x, BlasMatrix y, Index m, Index k, Index n, float alpha, float beta,
           Rows<float> out);
// Spares the first sgemm() the time that generating its code takes.
void generate_sgemm_code();

// int32 out[m, n] = uint8 x[m, k] * int8 y[k, n], all dense.
void integer_gemm(const void* x, const void* y, Index m, Index k, Index n, void* out);

}  // namespace kernelserve
