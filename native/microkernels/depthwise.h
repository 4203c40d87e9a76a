// Depthwise convolution along a line. A block of outputs stays in registers, and each input is
// loaded once for all the taps that meet it. Part of microkernels.cpp.
#pragma once

#include "microkernels/activations.h"

namespace kernelserve {
namespace {

// Images are mostly a multiple of 7 wide. The sums and 7 taps fit the 32 or 16 vector registers.
constexpr Index kShortBlock = 7, kLongBlock = kLanes == 16 ? 14 : 7;

// Adds neighbouring taps to one vector of channels. The first output's first tap is at `start`.
template <Index kTaps, Index kStride, Index kOutputs>
KERNELSERVE_INLINE void add_taps(Vector (&sums)[kOutputs], const float* line, const float* weights,
                                 Index start, Index size, Index channels) {
  constexpr Index kInputs = (kOutputs - 1) * kStride + kTaps;
  Vector taps[kTaps];
#pragma GCC unroll 8
  for (Index tap = 0; tap < kTaps; ++tap) taps[tap] = load(weights + tap * channels);
  Index at = start * channels;
  const auto limit = static_cast<std::uint64_t>(size * channels);
#pragma GCC unroll 64
  for (Index input = 0; input < kInputs; ++input, at += channels) {
    asm("" : "+r"(at));  // or every offset is worked out ahead, and kept on the stack
    if (__builtin_expect(static_cast<std::uint64_t>(at) >= limit, 0)) continue;
    Vector x = load(line + at);
#ifdef __AVX2__
    asm("" : "+v"(x));  // or it is loaded again for each tap
#endif
#pragma GCC unroll 8
    for (Index tap = 0; tap < kTaps; ++tap) {
      const Index offset = input - tap;
      if (offset >= 0 && offset % kStride == 0 && offset / kStride < kOutputs) {
        sums[offset / kStride] += x * taps[tap];
      }
    }
  }
}

template <Index kStride, Index kOutputs>
void depthwise_block(const DepthwiseLines& lines, const Axis& axis, Range outputs, Index channels,
                     float* out) {
  const Index start = axis.position(outputs.begin), size = axis.size, kernel = axis.kernel;
  const Combination& terms = lines.terms;
  for (Index next = 0; next < channels; next += kLanes) {
    const Index channel = next + kLanes <= channels ? next : channels - kLanes;  // may overlap
    const Vector bias = terms.bias ? load(terms.bias + channel) : Vector{};
    Vector sums[kOutputs];
#pragma GCC unroll 16
    for (Index i = 0; i < kOutputs; ++i) sums[i] = bias;
    for (const DepthwiseLine* line = lines.begin; line < lines.end; ++line) {
      const float* x = line->x + channel;
      for (Index tap = 0; tap < kernel;) {
        const float* weights = line->weights + tap * channels + channel;
        const Index left = kernel - tap, at = start + tap;
        if (left >= 7) {
          add_taps<7, kStride>(sums, x, weights, at, size, channels), tap += 7;
        } else if (left >= 5) {
          add_taps<5, kStride>(sums, x, weights, at, size, channels), tap += 5;
        } else if (left >= 3) {
          add_taps<3, kStride>(sums, x, weights, at, size, channels), tap += 3;
        } else {
          add_taps<1, kStride>(sums, x, weights, at, size, channels), tap += 1;
        }
      }
    }
    activate(sums, terms);
    if (terms.gain) {
      const Vector gain = load(terms.gain + channel), offset = load(terms.offset + channel);
#pragma GCC unroll 16
      for (Index i = 0; i < kOutputs; ++i) sums[i] = sums[i] * gain + offset;
    }
#pragma GCC unroll 16
    for (Index i = 0; i < kOutputs; ++i) {
      if (i < outputs.size()) store(out + i * channels + channel, sums[i]);
    }
    if (lines.totals) {
      Vector halves[2] = {};
#pragma GCC unroll 16
      for (Index i = 0; i < kOutputs; ++i) {
        if (i < outputs.size()) halves[i % 2] += sums[i];
      }
      const Vector earlier = load(lines.totals + channel);
      const auto overlap = static_cast<int>(next - channel);
      store(lines.totals + channel,
            kLaneNumbers < overlap ? earlier : earlier + halves[0] + halves[1]);
    }
  }
}

template <Index kStride>
void depthwise_with(const DepthwiseLines& lines, const Axis& axis, Range outputs, Index channels,
                    float* out) {
  for (Index at = outputs.begin; at < outputs.end; at += kLongBlock, out += kLongBlock * channels) {
    const Range block{at, at + kLongBlock < outputs.end ? at + kLongBlock : outputs.end};
    const auto loop = block.size() > kShortBlock ? depthwise_block<kStride, kLongBlock>
                                                 : depthwise_block<kStride, kShortBlock>;
    loop(lines, axis, block, channels, out);
  }
}

void depthwise(const DepthwiseLines& lines, const Axis& axis, Range outputs, Index channels,
               float* out) {
  const auto loop = axis.stride == 1 ? depthwise_with<1> : depthwise_with<2>;
  loop(lines, axis, outputs, channels, out);
}

}  // namespace
}  // namespace kernelserve
