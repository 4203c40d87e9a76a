// Elementwise functions that are too rare to have vector code in the microkernels.
#pragma once

#include "core/kernel.h"

namespace kernelserve {

// x -> the C library's function of that name. The dtype is float32 or float64.
KernelPtr make_libm(const std::string& function, DType dtype);

// x, y -> "and", "or", "xor", "shift_left" or "shift_right" of integers. y has as many elements as
// x, or one. A shift that is negative, or as long as the dtype, shifts every bit out.
KernelPtr make_bitwise(const std::string& function, DType dtype);

}  // namespace kernelserve
