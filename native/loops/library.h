// The functions that Eigen computes. Like the loops, they exist once for each instruction set.
#pragma once

#include "loops/loops.h"

namespace kernelserve::library::KERNELSERVE_LOOPS {

// These take whole runs, as NumberLoops::apply does.
void erf(const Floats* operands, float* out, Index count);
void sin(const Floats* operands, float* out, Index count);
void cos(const Floats* operands, float* out, Index count);
void pow(const Floats* operands, float* out, Index count);

}  // namespace kernelserve::library::KERNELSERVE_LOOPS
