// The discrete Fourier transform.
#pragma once

#include "core/kernel.h"

namespace kernelserve {

// The elements along the transformed axis, and the parts of each: 1 if real, or 2 if complex.
using SignalShape = std::pair<Index, Index>;

// x [outer, size, inner, parts] -> [outer, size, inner, parts], as `given` and `made` have them.
// x is cut or padded with zeros to `length`, and the first elements of its transform are kept.
// For a real result, x is the first half of a conjugate-symmetric spectrum.
// The dtype is float32 or float64, and the arithmetic always float64.
KernelPtr make_fft(Index outer, SignalShape given, Index inner, Index length, SignalShape made,
                   bool inverse, DType dtype);

}  // namespace kernelserve
