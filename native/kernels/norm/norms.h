// RMSNorm and GroupNorm.
#pragma once

#include "kernels/kernels.h"

namespace kernelserve {

// x is [samples, groups, channels, positions], and each group of each sample is normalised alone.
struct NormShape {
  Index samples, groups, channels, positions;
  bool centered;  // the mean is taken out first
  DType x, out;
};

// x, scale?, bias? -> out      scale and bias are float32 [groups, channels].
KernelPtr make_norm(const NormShape& shape, float epsilon);

}  // namespace kernelserve
