// Kernels that read an image at places that a request supplies, which may be any numbers at all.
// Images are [batch, channels, *sizes], with no size of 0. The dtype is float32 or float64.
#pragma once

#include "core/kernel.h"

namespace kernelserve {

// x `shape`, grid [batch, points, one to three coordinates] -> [batch, channels, points]
// The modes and paddings are ONNX's. A point that is nowhere, such as NaN, gives NaN.
KernelPtr make_grid_sample(const std::vector<Index>& shape, Index points, const std::string& mode,
                           const std::string& padding, bool align_corners, DType dtype);

// x `shape`, boxes [count, 4], int64 images [count] that have been checked
//   -> [count, channels, *bins]
// With 0 `samples`, a bin has one for each pixel. A box that is not finite gives NaN.
KernelPtr make_roi_align(const std::vector<Index>& shape, const std::vector<Index>& bins,
                         Index samples, float scale, bool half_pixel, bool maximum, DType dtype);

}  // namespace kernelserve
