// What the back ends of convolution share.
#pragma once

#include <functional>
#include <limits>

#include "core/onednn.h"
#include "kernels/conv/windows.h"

namespace kernelserve::convolution {

enum Input {
  kX,
  kWeight,
  kBias,
  kResidual,
  kXScale,
  kXZeroPoint,
  kWeightScale,
  kWeightZeroPoint,
  kOutScale,
  kOutZeroPoint,
  kGain,
  kOffset,
  kGate,
};

// The back ends, each with its file in backends/. select.cpp chooses among them.
// Our microkernel. It takes 16 channels or more, a stride of 1 or 2 along a line, and no dilation.
KernelPtr make_depthwise(const ConvolutionShape& shape, const Epilogue& epilogue);
// Our microkernel, for a pointwise float32 layer of one group.
KernelPtr make_pointwise(const ConvolutionShape& shape, const Epilogue& epilogue);
// oneDNN's convolution, on bands of rows. Null if oneDNN has no fast kernel for the shape.
KernelPtr make_onednn(const ConvolutionShape& shape, const Epilogue& epilogue);
// oneDNN's deconvolution, for float32 images of two dimensions and one group, if it has a fast one.
bool onednn_has_transposed(const ConvolutionShape& shape);
KernelPtr make_onednn_transposed(const ConvolutionShape& shape, const Epilogue& epilogue);
// im2col and a GEMM, which suits any shape.
KernelPtr make_im2col(const ConvolutionShape& shape, const Epilogue& epilogue);

inline bool is_byte(DType dtype) { return dtype == DType::int8 || dtype == DType::uint8; }
inline bool is_integer(const ConvolutionShape& shape) {
  return is_byte(shape.x) && is_byte(shape.weight);
}
// Whether each output reads its own pixel and no other.
inline bool is_pointwise(const Axis& axis) {
  return axis.kernel == 1 && axis.before == 0 && axis.out == axis.size &&
         (axis.stride == 1 || axis.size == 1);
}
inline bool is_pointwise(const Window& window) {
  return is_pointwise(window.planes) && is_pointwise(window.rows) && is_pointwise(window.columns);
}
// How many products make up one sum.
inline Index gemm_k(const ConvolutionShape& shape) { return shape.window.taps() * shape.inputs; }

// float32 holds a short sum of products of 8-bit differences exactly: 255 * 255 * 256 < 2^24.
inline bool is_exact_in_floats(const ConvolutionShape& shape) {
  return !is_integer(shape) || gemm_k(shape) <= 256;
}

// An input that is one number or one for each channel.
inline float of_channel(const Arguments& arguments, Input input, Index channel, float absent) {
  if (!arguments.has(input)) return absent;
  return arguments[input].as<float>()[arguments[input].count<float>() == 1 ? 0 : channel];
}

// Refuses zero points that their tensor's dtype cannot hold, since exactness rests on that.
void check_zero_points(const ConvolutionShape& shape, const Arguments& arguments);

// Writes the filters of these output channels as [channels, taps, inputs].
void read_filters(const ConvolutionShape& shape, const char* weight, Range channels, Target to);

// Integers that are computed as floats lose their zero points first, so the weight's are part of a
// pack's layout. A warm-up may not have them.
void subtract(float zero_point, Target values, Index count);
void read_centred_filters(const ConvolutionShape& shape, const Arguments& arguments, Range channels,
                          Target to);
PackLayout with_zero_points(PackLayout layout, const Arguments& arguments);
inline bool knows_zero_points(const Arguments& arguments) {
  return !arguments.has(kWeightZeroPoint) || arguments[kWeightZeroPoint].data;
}

// What a pack's layout starts with.
enum PackKind : Index { kDepthwisePack, kPointwisePack, kOneDnnPack, kIm2colPack, kWinogradPack };

// The pack that has a layout of oneDNN's.
PackLayout key_of(const dnnl::memory::desc& layout);

// The weight as `fill` packs it: kept with a resident one if there is space, and else made anew.
// `layout` need not say what the shape does. If `only_kept`, null takes the place of a new one.
std::shared_ptr<Block> packed_weight(const ConvolutionShape& shape, const Buffer& weight,
                                     PackLayout layout, Index bytes, bool only_kept,
                                     const std::function<void(char*)>& fill);

// Whether the bias and the activation come first, so that a kernel can apply them in its registers.
inline bool can_start_epilogue(const ConvolutionShape& shape, const Epilogue& epilogue) {
  return !is_integer(shape) && !epilogue.residual_first;
}
inline Epilogue without_clip(Epilogue epilogue) {
  epilogue.high = std::numeric_limits<float>::infinity();
  epilogue.low = -epilogue.high;
  return epilogue;
}

// Takes tiles of sums through the epilogue into the output, for one run of a kernel.
class Finisher {
 public:
  // Allocates the output. If the sums come `biased`, the bias is not added again.
  Finisher(const Epilogue& epilogue, Arguments& arguments, Index pixels, Index channels,
           bool biased = false);

  Target out() const { return out_; }
  bool changes_sums() const { return changes_sums_; }
  // The sums may already be in their place in the output.
  void finish(Rows<const float> sums, Range pixels, Range channels) const;

  // Whether one Combination is the whole epilogue. A kernel may then apply it in its registers,
  // and write to out() itself.
  bool is_one_combination() const {
    return epilogue_.function == Function::identity && !requantizes_ &&
           out_.dtype == DType::float32 && residual_.dtype == DType::float32;
  }
  Combination combination_at(Index pixel, Index channel) const;

 private:
  Combination terms_from(Index channel, Rows<const float> residual) const;
  void finish_piece(Rows<const float> sums, Range pixels, Range channels) const;

  const Epilogue& epilogue_;
  Index channels_;
  Target out_;
  Source residual_;
  const float *bias_, *gain_, *offset_;
  std::vector<float> scales_;
  float out_scale_, out_zero_point_;
  bool requantizes_, combines_, changes_sums_;
};

}  // namespace kernelserve::convolution
