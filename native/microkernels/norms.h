// The two passes of RMSNorm and GroupNorm. Part of microkernels.cpp.
#pragma once

#include "microkernels/rows.h"

namespace kernelserve {
namespace {

// Several vectors of sums hide the latency of adding to them.
[[gnu::flatten]] Deviations deviations(const float* x, Index count, float origin) {
  constexpr Index kSums = 2 * kLanes;
  double sums[kSums] = {}, squares[kSums] = {};
  const auto add = [&](Index at, Index size) {
    each(size, [&](Index i) {
      const double distance = static_cast<double>(x[at + i]) - origin;
      sums[i] += distance;
      squares[i] += distance * distance;
    });
  };
  Index at = 0;
  for (; at + kSums <= count; at += kSums) add(at, kSums);
  add(at, count - at);
#pragma GCC unroll 5
  for (Index half = kSums / 2; half > 0; half /= 2) {
    each(half, [&](Index i) { sums[i] += sums[half + i], squares[i] += squares[half + i]; });
  }
  return {sums[0], squares[0]};
}

[[gnu::flatten]] void normalize(const float* x, Normalization terms, Channels channels, float* out,
                                Index count) {
  const auto centered = [=](auto values) { return values - terms.mean - terms.mean_rest; };
  const float *scale = channels.scale, *bias = channels.bias;
  if (channels.positions == 1) {
    return across(count, [=](auto get, auto put) {
      auto values = centered(get(x)) * terms.inverse_deviation;
      if (scale) values *= get(scale);
      if (bias) values += get(bias);
      put(out, values);
    });
  }
  for (Index at = 0, end = channels.positions - channels.first_position; at < count;
       at = end, end += channels.positions) {
    const float factor = terms.inverse_deviation * (scale ? *scale++ : 1);
    const float term = bias ? *bias++ : 0;
    across((end < count ? end : count) - at,
           [=](auto get, auto put) { put(out + at, centered(get(x + at)) * factor + term); });
  }
}

}  // namespace
}  // namespace kernelserve
