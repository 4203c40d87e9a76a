// The two passes of dynamic quantisation. Part of microkernels.cpp.
#pragma once

#include "microkernels/elementwise.h"

namespace kernelserve {
namespace {

// Read as integers, the bits of floats are ordered by magnitude within each sign, NaN last.
Extremes extremes(const float* x, Index count, Extremes so_far) {
  auto highest = static_cast<std::int32_t>(bits_of(so_far.highest));
  std::uint32_t lowest = bits_of(so_far.lowest) | 0x80000000;
  for (Index i = 0; i < count; ++i) {
    const std::uint32_t bits = bits_of(x[i]);
    highest = static_cast<std::int32_t>(bits) > highest ? static_cast<std::int32_t>(bits) : highest;
    lowest = bits > lowest ? bits : lowest;
  }
  return {float_of(lowest), float_of(highest)};
}

// Multiplying by the scale's inverse would round some elements the other way.
void quantize(const float* x, float scale, float zero_point, std::uint8_t* out, Index count) {
  const float least = -zero_point, most = 255 - zero_point;
  const auto zero = static_cast<std::uint32_t>(zero_point);
  each(count, [=](Index i) {
    float steps = x[i] / scale;
    steps = steps > least ? steps : least;  // NaN too
    steps = steps < most ? steps : most;
    out[i] = static_cast<std::uint8_t>(bits_of(steps + kRounder) + zero);
  });
}

}  // namespace
}  // namespace kernelserve
