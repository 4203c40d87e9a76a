// Chooses the back end of every convolution. Each has its file in backends/.
//
// oneDNN is the default. One of ours stands in only where it is exact and oneDNN is not, or where
// `python -m benchmarks backends` shows it at least 5% ahead. Among the direct ones, speed is
// judged by the weight alone, so that every size of input can share a pack.
#include "kernels/gemm/select.h"

#include "kernels/conv/backends/winograd.h"
#include "kernels/conv/convolution.h"

namespace kernelserve {
namespace {

using namespace convolution;

constexpr Index kVector = 16;      // floats, with AVX-512
constexpr Index kMostTaps = 1024;  // oneDNN unrolls its loops over them

// Our pointwise kernel reads all of a weight for each band, so it must stay in the L2 cache.
constexpr Index kMostCachedWeights = 256 * 1024;

bool depthwise_is_faster(const ConvolutionShape& shape) {
  const Axis& columns = shape.window.columns;
  return shape.inputs == 1 && shape.outputs == 1 && shape.groups >= kVector &&
         columns.stride <= 2 && columns.dilation == 1 && is_exact_in_floats(shape);
}

bool pointwise_is_faster(const ConvolutionShape& shape) {
  const bool is_float32 = shape.x == DType::float32 && shape.weight == DType::float32 &&
                          shape.precision == DType::float32;
  return is_float32 && is_pointwise(shape.window) && shape.groups == 1 &&
         shape.inputs * shape.outputs < kMostCachedWeights;
}

bool im2col_is_faster(const ConvolutionShape& shape) {
  const Index weights = shape.outputs * gemm_k(shape);
  // oneDNN's bands would be rounded again for each slice of a large weight.
  if (shape.precision == DType::bfloat16) {
    return has_native_bfloat16() && shape.window.taps() == 1 && weights > 64 * 1024;
  }
  // Large weights gain more from our GEMM's prefetching than copying out the patches costs.
  const bool is_plain = shape.x == DType::float32 && shape.weight == DType::float32 &&
                        shape.groups == 1 && shape.outputs >= 64;
  const bool copies_little = shape.window.taps() == shape.window.columns.kernel;
  const Index fewest = shape.window.taps() == 1 ? 1024 : copies_little ? 512 : 2048;
  return microkernel_takes_all_rows() && is_plain && weights >= fewest * 1024;
}

bool needs_im2col(const ConvolutionShape& shape) {
  // Only a GEMM can quantise each pixel with a scale of its own.
  if (shape.precision == DType::int8 || shape.window.taps() > kMostTaps) return true;
  // oneDNN's integer convolutions pass their sums through a float, and saturate without VNNI. So
  // integers go to it only as floats, which repays where groups are too narrow for a GEMM, or
  // without VNNI where they are too shallow.
  const bool is_shallow = !has_vnni() && gemm_k(shape) < 64;
  const bool is_narrow = shape.groups > 1 && shape.outputs < kVector;
  return is_integer(shape) && (!is_exact_in_floats(shape) || !(is_narrow || is_shallow));
}

bool suits_winograd(const ConvolutionShape& shape) {
  const auto fits = [](const Axis& axis) {
    return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1;
  };
  const Window& window = shape.window;
  return fits(window.rows) && fits(window.columns) && window.planes.size == 1 &&
         is_pointwise(window.planes) && shape.groups == 1 && shape.x == DType::float32 &&
         shape.weight == DType::float32 && shape.precision == DType::float32;
}

// The side of Winograd's tiles, or 0 if the direct sum is faster. A larger tile multiplies less but
// has a larger pack, which an image needs enough tiles to repay reading. The number of images does
// not count, so every size of batch shares a pack.
Index winograd_tile(const ConvolutionShape& shape) {
  const Index filters = shape.inputs * shape.outputs;
  // With few channels, the transforms take longer than the multiplications that they save.
  const bool is_wide = std::min(shape.inputs, shape.outputs) >= kVector && filters >= 32 * 32;
  if (only_onednn() || !suits_winograd(shape) || !is_wide) return 0;
  const Window& window = shape.window;
  const auto tiles = [&](Index tile) {
    return ceil_div(window.rows.out, tile) * ceil_div(window.columns.out, tile);
  };
  // The share of the direct multiplications that is left. Tiles may overhang the image.
  const auto share = [&](Index tile) {
    return static_cast<double>(tiles(tile)) * (tile + 2) * (tile + 2) / 9 / window.out_pixels();
  };
  // Rounding errors grow with the tile and with the inputs, and must stay within 1e-5.
  if (shape.inputs <= 512 && tiles(4) >= 25 && share(4) <= 0.4) return 4;
  const Index fewest = filters >= 128 * 128 ? 16 : 25;
  return shape.inputs <= 2048 && tiles(2) >= fewest && share(2) <= 0.6 ? 2 : 0;
}

KernelPtr make_direct(const ConvolutionShape& shape, const Epilogue& epilogue) {
  if (shape.averages) return make_depthwise(shape, epilogue);
  if (shape.is_gated) return make_pointwise(shape, epilogue);
  if (!only_onednn()) {
    if (pointwise_is_faster(shape)) return make_pointwise(shape, epilogue);
    if (depthwise_is_faster(shape)) return make_depthwise(shape, epilogue);
    if (im2col_is_faster(shape)) return make_im2col(shape, epilogue);
  }
  const KernelPtr onednn = needs_im2col(shape) ? nullptr : make_onednn(shape, epilogue);
  return onednn ? onednn : make_im2col(shape, epilogue);
}

}  // namespace

KernelPtr make_convolution(const ConvolutionShape& shape, const Epilogue& epilogue) {
  const SingleThreaded single_threaded;
  const KernelPtr direct = make_direct(shape, epilogue);
  const Index tile = winograd_tile(shape);
  return tile > 0 ? make_winograd(shape, epilogue, tile, direct) : direct;
}

// Every band reads all of the weight, which must stay in the L2 cache. A sequence's length changes
// from call to call, and oneDNN would generate code for each.
bool transposes_directly(const ConvolutionShape& shape) {
  const SingleThreaded single_threaded;
  const Window& window = shape.window;
  const bool is_image = window.planes.size == 1 && is_pointwise(window.planes) &&
                        window.rows.size > 1 && window.columns.size > 1;
  return is_image && std::min(shape.inputs, shape.outputs) >= kVector &&
         shape.outputs * gemm_k(shape) < kMostCachedWeights && onednn_has_transposed(shape);
}

KernelPtr make_transposed_convolution(const ConvolutionShape& shape, const Epilogue& epilogue) {
  const SingleThreaded single_threaded;
  return make_onednn_transposed(shape, epilogue);
}

double convolution_pack_growth(const ConvolutionShape& shape) {
  const Index tile = winograd_tile(shape);
  return tile > 0 ? (tile + 2) * (tile + 2) / 9.0 : 1;
}

}  // namespace kernelserve
