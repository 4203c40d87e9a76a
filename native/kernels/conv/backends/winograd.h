// Winograd convolution, for float32 3x3 windows with a stride of 1.
#pragma once

#include "kernels/conv/convolution.h"

namespace kernelserve::convolution {

// F(tile, 3), where `tile` is 2 or 4. It takes one group, of 16 or more inputs and outputs.
// Transforming a weight for one use would cost more than it saves, so `direct` runs the calls whose
// weight is not resident, or has no room for its pack.
KernelPtr make_winograd(const ConvolutionShape& shape, const Epilogue& epilogue, Index tile,
                        KernelPtr direct);

}  // namespace kernelserve::convolution
