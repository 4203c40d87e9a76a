// The microkernels of convolution, pooling and resizing, which microkernels().windows points to.
#pragma once

#include "microkernels/microkernels.h"

namespace kernelserve {

struct Range {
  Index begin, end;

  KERNELSERVE_INLINE Index size() const { return end - begin; }
};

// Those i in [0, count) for which start + i * step lies in [0, limit).
KERNELSERVE_INLINE Range steps_within(Index start, Index step, Index count, Index limit) {
  if (start >= 0 && start + (count - 1) * step < limit) return {0, count};
  const Index begin = start < 0 ? ceil_div(-start, step) : 0;
  const Index past = start < limit ? ceil_div(limit - start, step) : 0;
  const Index end = past < count ? past : count;
  return begin < end ? Range{begin, end} : Range{0, 0};
}

// How a window slides along one spatial dimension. The default is a dimension that is not there.
struct Axis {
  Index size = 1, out = 1, kernel = 1, stride = 1, dilation = 1;
  Index before = 0, after = 0;  // padding

  KERNELSERVE_INLINE Index extent() const { return (kernel - 1) * dilation + 1; }
  // How much of the padded input this many neighbouring outputs read.
  KERNELSERVE_INLINE Index reach(Index outputs) const { return (outputs - 1) * stride + extent(); }
  KERNELSERVE_INLINE Index position(Index output, Index tap = 0) const {
    return output * stride - before + tap * dilation;
  }
  // The taps of an output that fall on the input, and not on padding.
  KERNELSERVE_INLINE Range taps(Index output) const {
    return steps_within(position(output), dilation, kernel, size);
  }
  // What an average divides by. With ceil_mode a window can overhang even the padding.
  KERNELSERVE_INLINE Index counted(Index output, bool with_padding) const {
    if (!with_padding) return taps(output).size();
    return steps_within(output * stride, dilation, kernel, before + size + after).size();
  }
};

enum class Pooling { maximum, average, padded_average };

// Lines of pixels that lie under the same windows. Each holds the pixels from `origin` on.
struct PooledLines {
  static constexpr Index kMost = 3;

  const float* starts[kMost];
  Index count, origin;
  float depth;  // how many lines an average counts, with any padding and any merged beforehand
};

// The activations that are worth doing in the same pass as the bias.
enum class FusedActivation { clip, hard_swish, swish };

// activation(sums * scales + bias + before) * gain + offset + after. Any may be null, but the gain
// and the offset come together, and there is one residual at most.
struct Combination {
  const float *scales = nullptr, *bias = nullptr;  // one for each column
  const float *gain = nullptr, *offset = nullptr;  // likewise
  Rows<const float> before{}, after{};
  FusedActivation activation = FusedActivation::clip;
  float low = -__builtin_inff(), high = __builtin_inff();
};

// What integer products owe to zero points. It all wraps around, and is right if the result fits.
struct ZeroPointTerms {
  const std::uint32_t* columns;      // x's zero point times the sum of each filter
  const std::uint32_t* zero_points;  // of each filter
  const std::int32_t* rows;          // the sum of each patch, less its zero points; or null
};

// For each tap, where each of `count` outputs reads and with what weight.
struct Interpolation {
  Index taps, count;
  const std::int32_t* positions;  // [taps, count], never falling along a tap
  const float* weights;           // likewise; a lone tap has none, and its bits are copied
};

// A line of the input, [size, channels], and the taps that slide along it, [kernel, channels].
struct DepthwiseLine {
  const float *x, *weights;
};

// A line of the output is the sum over these, combined with terms that have no scales and no
// residual.
struct DepthwiseLines {
  const DepthwiseLine *begin, *end;
  const Combination& terms;
  float* totals;  // of each channel, to which the outputs are added; or null
};

// Some pixels times one panel of a pointwise convolution's weight.
struct PointwiseTile {
  Rows<const float> x;
  const float* weights;  // [inputs, outputs rounded up to whole vectors]
  Index pixels, inputs, outputs;
  Rows<float> out;
  const float* gate = nullptr;  // multiplies each input, which costs a wide panel the most
};

struct WinogradMicrokernels;  // in winograd_table.h

struct WindowMicrokernels {
  // Takes 16 channels or more, a stride of 1 or 2, and no dilation.
  void (*depthwise)(const DepthwiseLines& lines, const Axis& axis, Range outputs, Index channels,
                    float* out);
  // The floats in a vector, and the most outputs of a pointwise tile.
  Index lanes, widest_panel;
  // The terms have no scales.
  void (*pointwise)(const PointwiseTile& tile, const Combination& terms);
  // out may be sums.
  void (*combine)(Rows<const float> sums, const Combination& terms, Rows<float> out, Index rows,
                  Index columns);
  // x / scale + zero_point. For integers, the quotient is rounded first and the sum saturates.
  void (*requantize)(const float* x, Target to, Index count, float scale, float zero_point);
  // The tile holds the bits of int32s, and is left so unless `to_floats`.
  void (*remove_zero_points)(Rows<float> tile, const ZeroPointTerms& terms, Index rows,
                             Index columns, bool to_floats);
  void (*pool_line)(Pooling pooling, const PooledLines& lines, const Axis& axis, Range outputs,
                    Index channels, float* out);
  // [size, inner] -> [outputs, inner]
  void (*interpolate)(const float* x, Index size, Index inner, const Interpolation& table,
                      Range outputs, float* out);
  const WinogradMicrokernels* winograd;
};

}  // namespace kernelserve
