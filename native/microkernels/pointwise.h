// Pointwise convolution: a GEMM whose sums go through the whole epilogue before they leave the
// registers. Part of microkernels.cpp.
#pragma once

#include "microkernels/activations.h"

namespace kernelserve {
namespace {

// A block's sums, one row of the panel and one element of x fit the 32 or 16 vector registers.
constexpr Index kPanelVectors = kLanes == 16 ? 4 : 3;
constexpr Index block_pixels(Index vectors) {
  const Index most = (kLanes == 16 ? 24 : 12) / vectors;
  return most < 8 ? most : 8;  // each pixel's address takes a register too
}

template <Index kPixels, Index kVectors>
KERNELSERVE_INLINE void pointwise_block(const PointwiseTile& tile, const Combination& terms,
                                        Index first) {
  constexpr Index kCount = kPixels * kVectors;
  const Index last_lanes = tile.outputs - (kVectors - 1) * kLanes;
  const auto read = [=](const float* row, Index v) __attribute__((always_inline)) {
    return v < kVectors - 1 ? load(row + v * kLanes) : load_first(row + v * kLanes, last_lanes);
  };
  Vector sums[kCount];
  const auto add = [&](Rows<const float> residual) __attribute__((always_inline)) {
#pragma GCC unroll 24
    for (Index i = 0; i < kCount; ++i) {
      sums[i] += read(residual.data + (first + i / kVectors) * residual.stride, i % kVectors);
    }
  };

#pragma GCC unroll 4
  for (Index v = 0; v < kVectors; ++v) {
    const Vector bias = terms.bias ? read(terms.bias, v) : Vector{};
#pragma GCC unroll 8
    for (Index pixel = 0; pixel < kPixels; ++pixel) sums[pixel * kVectors + v] = bias;
  }
  const Index stride = tile.x.stride;
  const float *x = tile.x.data + first * stride, *panel = tile.weights;
  const auto multiply = [&](auto gated) __attribute__((always_inline)) {
    for (const float* end = x + tile.inputs; x < end; ++x, panel += kVectors * kLanes) {
      Vector weights[kVectors];
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v) weights[v] = load(panel + v * kLanes);
      gated(weights);
#pragma GCC unroll 24
      for (Index i = 0; i < kCount; ++i)
        sums[i] += x[i / kVectors * stride] * weights[i % kVectors];
    }
  };
  if (const float* gate = tile.gate) {
    multiply([&](Vector* weights) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v) weights[v] *= *gate;
      ++gate;
    });
  } else {
    multiply([](Vector*) {});
  }

  if (terms.before.data) add(terms.before);
  activate(sums, terms);
  if (terms.gain) {
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; ++v) {
      const Vector gain = read(terms.gain, v), offset = read(terms.offset, v);
#pragma GCC unroll 8
      for (Index i = v; i < kCount; i += kVectors) sums[i] = sums[i] * gain + offset;
    }
  }
  if (terms.after.data) add(terms.after);
  const Rows<float> out = tile.out;
#pragma GCC unroll 24
  for (Index i = 0; i < kCount; ++i) {
    const Index v = i % kVectors;
    store_first(out.data + (first + i / kVectors) * out.stride + v * kLanes, sums[i],
                v < kVectors - 1 ? kLanes : last_lanes);
  }
}

// The last block overlaps the one before it. Fewer pixels than a block go in smaller ones.
template <Index kVectors, Index kPixels = block_pixels(kVectors)>
[[gnu::noinline]] void pointwise_with(const PointwiseTile& tile, const Combination& terms) {
  if constexpr (kPixels > 1) {
    if (tile.pixels < kPixels) return pointwise_with<kVectors, (kPixels > 3 ? 3 : 1)>(tile, terms);
  }
  const Index last = tile.pixels - kPixels;
  for (Index next = 0; next < last + kPixels; next += kPixels) {
    pointwise_block<kPixels, kVectors>(tile, terms, next < last ? next : last);
  }
}

template <Index kVectors = kPanelVectors>
void pointwise(const PointwiseTile& tile, const Combination& terms) {
  if constexpr (kVectors > 1) {
    if (tile.outputs <= (kVectors - 1) * kLanes) return pointwise<kVectors - 1>(tile, terms);
  }
  pointwise_with<kVectors>(tile, terms);
}

}  // namespace
}  // namespace kernelserve
