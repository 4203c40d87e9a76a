// Chooses how a convolution runs, and reads its weight.
#include "kernels/convolution.h"

#include <cmath>

#include "core/onednn.h"
#include "kernels/matrix.h"

namespace kernelserve {
namespace convolution {
namespace {

void check_zero_point(const Arguments& arguments, Input input, const std::string& name,
                      DType dtype) {
  if (!arguments.has(input)) return;
  const int lowest = dtype == DType::int8 ? -128 : 0, highest = lowest + 255;
  const float* values = arguments[input].as<float>();
  const auto fits = [=](float x) { return x >= lowest && x <= highest && x == std::floor(x); };
  if (std::all_of(values, values + arguments[input].count<float>(), fits)) return;
  throw InvalidValue(name + "_zero_point must be whole and from " + std::to_string(lowest) +
                     " to " + std::to_string(highest) + ", since " + name + " is " +
                     (dtype == DType::int8 ? "int8" : "uint8"));
}

}  // namespace

void check_zero_points(const ConvolutionShape& shape, const Arguments& arguments) {
  check_zero_point(arguments, kXZeroPoint, "x", shape.x);
  check_zero_point(arguments, kWeightZeroPoint, "weight", shape.weight);
}

void read_filters(const ConvolutionShape& shape, const char* weight, Range channels, Target to) {
  const Source source{shape.weight, weight};
  const Index depth = depth_of(shape), taps = shape.window.taps();
  for (Index channel = channels.begin; channel < channels.end; ++channel, to = to + depth) {
    if (shape.transposed_taps == 0) {
      const Strides strides = taps == 1 ? Strides{depth, 1} : Strides{1, taps};
      convert_matrix(source + channel * depth, strides, to, shape.inputs, taps, shape.inputs);
      continue;
    }
    const Index within = channel % shape.outputs, per_tap = shape.outputs / shape.transposed_taps;
    const Index column = within % per_tap * shape.transposed_taps + within / per_tap;
    convert_matrix(source + ((channel - within) * depth + column), {0, shape.outputs}, to, depth, 1,
                   depth);
  }
}

void subtract(float zero_point, Target values, Index count) {
  if (zero_point == 0) return;
  auto* data = static_cast<float*>(values.data);
  loops().binary(Function::subtract, {data, count}, {&zero_point, 1}, data, count);
}

void read_centred_filters(const ConvolutionShape& shape, const Arguments& arguments, Range channels,
                          Target to) {
  read_filters(shape, arguments[kWeight].data, channels, to);
  const Index depth = depth_of(shape);
  for (Index channel = channels.begin; channel < channels.end; ++channel, to = to + depth) {
    subtract(of_channel(arguments, kWeightZeroPoint, channel, 0), to, depth);
  }
}

PackLayout with_zero_points(PackLayout layout, const Arguments& arguments) {
  if (!arguments.has(kWeightZeroPoint)) return layout;
  const auto* bits = arguments[kWeightZeroPoint].as<std::uint32_t>();
  layout.insert(layout.end(), bits, bits + arguments[kWeightZeroPoint].count<float>());
  return layout;
}

std::shared_ptr<Block> packed_weight(const ConvolutionShape& shape, const Buffer& weight,
                                     PackLayout layout, Index bytes, bool only_kept,
                                     const std::function<void(char*)>& fill) {
  if (weight.resident) {
    layout.insert(layout.begin(), {dnnl_convolution, shape.groups, shape.inputs, shape.outputs,
                                   shape.transposed_taps, static_cast<Index>(shape.weight)});
    if (auto kept = weight.resident->pack(layout, bytes, fill)) return kept;
  }
  if (only_kept) return nullptr;
  auto block = std::make_shared<Block>(bytes);
  fill(block->data());
  return block;
}

}  // namespace convolution

KernelPtr make_convolution(const ConvolutionShape& shape, const Epilogue& epilogue) {
  const SingleThreaded single_threaded;
  if (auto kernel = convolution::make_depthwise(shape, epilogue)) return kernel;
  if (convolution::prefers_patches(shape)) return convolution::make_patched(shape, epilogue);
  if (auto kernel = convolution::make_banded(shape, epilogue)) return kernel;
  return convolution::make_patched(shape, epilogue);
}

}  // namespace kernelserve
