// The activations that a convolution applies to its sums. Part of microkernels.cpp.
#pragma once

#include "microkernels/transpose.h"
#include "microkernels/windows_table.h"

namespace kernelserve {
namespace {

template <class Values>
KERNELSERVE_INLINE Values clipped(Values x, float low, float high) {
  const Values lows = low - Values{}, highs = high - Values{};
  x = lows > x ? lows : x;
  return highs < x ? highs : x;
}

// x / (1 + 2^t), with 2^t = 2^n 2^f. The clip makes 2^n zero at one end and infinite at the other.
// The polynomial is a least-squares fit to 2^f, within 1e-7 of it.
KERNELSERVE_INLINE Vector swish(Vector x) {
  using Bits = std::uint32_t __attribute__((vector_size(sizeof(Vector))));
  const Vector t = clipped(x * -1.44269504f, -127, 128), shifted = t + (kRounder + 127);
  const Vector f = t - (shifted - (kRounder + 127));
  const Vector high = 0.055507427f + f * (0.0096754694f + f * 0.001326698f);
  const Vector power = 1.0000001f + f * (0.69314695f + f * (0.24022122f + f * high));
  return x / (1 + power * __builtin_bit_cast(Vector, __builtin_bit_cast(Bits, shifted) << 23));
}

KERNELSERVE_INLINE float swish(float x) { return x * sigmoid(x); }

template <class Values>
KERNELSERVE_INLINE Values hard_swish(Values x) {
  return x * clipped(x * (1.0f / 6) + 0.5f, 0, 1);
}

// Activates sums that are in registers. The choice is made once for all of them.
template <Index kCount>
KERNELSERVE_INLINE void activate(Vector (&sums)[kCount], const Combination& terms) {
  if (terms.activation == FusedActivation::hard_swish) {
#pragma GCC unroll 24
    for (Index i = 0; i < kCount; ++i) sums[i] = hard_swish(sums[i]);
  } else if (terms.activation == FusedActivation::swish) {
#pragma GCC unroll 24
    for (Index i = 0; i < kCount; ++i) sums[i] = swish(sums[i]);
  } else if (terms.low > -kInfinity || terms.high < kInfinity) {
#pragma GCC unroll 24
    for (Index i = 0; i < kCount; ++i) sums[i] = clipped(sums[i], terms.low, terms.high);
  }
}

}  // namespace
}  // namespace kernelserve
