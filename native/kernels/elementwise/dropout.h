// Seeded dropout.
#pragma once

#include "core/kernel.h"

namespace kernelserve {

// x, seed, p? -> out. Whether an element is kept depends on the seed and its place alone.
// The seed is int64 or float32.
KernelPtr make_dropout(Index count, DType dtype, DType out, DType seed, float default_p);

}  // namespace kernelserve
