// erf, sin, cos and pow, which Eigen computes: oneDNN has none of the first three, and its pow
// takes one fixed exponent. Like the microkernels, they exist once for each instruction set.
#pragma once

#include "microkernels/microkernels.h"

namespace kernelserve::library::KERNELSERVE_TARGET {

// These take whole runs, as NumberMicrokernels::apply does.
void erf(const Floats* operands, float* out, Index count);
void sin(const Floats* operands, float* out, Index count);
void cos(const Floats* operands, float* out, Index count);
void pow(const Floats* operands, float* out, Index count);

}  // namespace kernelserve::library::KERNELSERVE_TARGET
