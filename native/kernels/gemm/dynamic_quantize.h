// Dynamic quantisation. It divides, and keeps subnormal numbers, to match ONNX's
// DynamicQuantizeLinear bit for bit.
#pragma once

#include "core/kernel.h"

namespace kernelserve {

// float32 x of any size -> uint8 out?, float32 scale?, uint8 zero_point?
KernelPtr make_dynamic_quantize();

}  // namespace kernelserve
