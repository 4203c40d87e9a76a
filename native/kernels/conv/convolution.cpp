// Reads and packs a convolution's weight.
#include "kernels/conv/convolution.h"

#include <cmath>

#include "core/onednn.h"
#include "kernels/gemm/matrix.h"

namespace kernelserve::convolution {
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
  const Index depth = gemm_k(shape), taps = shape.window.taps();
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
  microkernels().binary(Function::subtract, {data, count}, {&zero_point, 1}, data, count);
}

void read_centred_filters(const ConvolutionShape& shape, const Arguments& arguments, Range channels,
                          Target to) {
  read_filters(shape, arguments[kWeight].data, channels, to);
  const Index depth = gemm_k(shape);
  for (Index channel = channels.begin; channel < channels.end; ++channel, to = to + depth) {
    subtract(of_channel(arguments, kWeightZeroPoint, channel, 0), to, depth);
  }
}

PackLayout key_of(const dnnl::memory::desc& layout) {
  PackLayout key{kOneDnnPack, static_cast<Index>(layout.get_data_type()),
                 static_cast<Index>(layout.get_size())};
  for (const auto& part : {layout.get_dims(), layout.get_strides(), layout.get_inner_blks(),
                           layout.get_inner_idxs()}) {
    key.push_back(static_cast<Index>(part.size()));
    key.insert(key.end(), part.begin(), part.end());
  }
  return key;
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

}  // namespace kernelserve::convolution
