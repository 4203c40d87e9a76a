// The kernels that slide a window: convolution, pooling and resizing. As in kernels.h, the
// operators have checked the shapes. Images are channels-last: [images, spatial..., channels].
#pragma once

#include "kernels/kernels.h"
#include "microkernels/windows_table.h"

namespace kernelserve {

// With fewer than three spatial dimensions, the first are left as Axis{}.
struct Window {
  Axis planes, rows, columns;

  Index pixels() const { return planes.size * rows.size * columns.size; }
  Index out_pixels() const { return planes.out * rows.out * columns.out; }
  Index taps() const { return planes.kernel * rows.kernel * columns.kernel; }
};

// Where a line of the output is: its pixels differ only in their column.
struct Line {
  Line(const Window& window, Index index)
      : image(index / window.rows.out / window.planes.out),
        plane(index / window.rows.out % window.planes.out),
        row(index % window.rows.out) {}

  Index image, plane, row;
};

// Calls body(first pixel, plane's tap, row's tap) for each line of the input that `line` reads.
template <class Body>
void for_each_line_under(const Window& window, const Line& line, const Body& body) {
  const Range deep = window.planes.taps(line.plane), down = window.rows.taps(line.row);
  for (Index i = deep.begin; i < deep.end; ++i) {
    const Index plane = line.image * window.planes.size + window.planes.position(line.plane, i);
    for (Index j = down.begin; j < down.end; ++j) {
      const Index row = plane * window.rows.size + window.rows.position(line.row, j);
      body(row * window.columns.size, i, j);
    }
  }
}

// What becomes of a convolution's sums. They are scaled and get their bias; then comes the
// activation, which is either `function` or the fused `activation`.
struct Epilogue {
  Function function;
  FusedActivation activation;
  float low, high;      // of the clip
  bool is_relu;         // the clip is relu, which unlike any other may turn NaN into 0
  bool residual_first;  // the residual is added before the activation, and not after
  DType residual, out;
};

struct ConvolutionShape {
  Index images, groups;
  Index inputs, outputs;  // channels of each group
  Window window;
  DType x, weight;  // if both have 8 bits, the sums are exact integers
  // If not 0, the weight is a transposed convolution's with this many taps, the window is a single
  // pixel, and a group's outputs are [taps, channels]: what overlap_add takes.
  Index transposed_taps;
  DType precision = DType::float32;  // to which a float32 convolution may round its factors
  bool size_varies = false;          // a model will bring the same layer images of other sizes
  // The two halves of a squeeze-and-excite, for float32 alone.
  bool averages = false;  // a layer that make_depthwise takes also gives each channel's mean
  bool is_gated = false;  // a pointwise layer of one group multiplies x by a gate first
};
// x, weight, bias?, residual?, x_scale?, x_zero_point?, weight_scale?, weight_zero_point?,
// out_scale?, out_zero_point?, gain?, offset?, gate? -> out, mean?
// The weight is in PyTorch's layout. Its scale and zero point are one number, or one for each
// channel of the output. They and x's are only for 8-bit operands. bias is float32.
// The activation's result is multiplied by the gain and gets the offset, which are given together,
// with a float for each channel. The gate and the mean are [images, channels].
KernelPtr make_convolution(const ConvolutionShape& shape, const Epilogue& epilogue);
// How many elements a pack holds for each of the weight's. Winograd's transform adds to them.
double convolution_pack_growth(const ConvolutionShape& shape);

// A float32 transposed convolution of one group takes one kernel if `transposes_directly`. Its
// window goes from x to the larger output, and its arguments are make_convolution's. Any other
// takes two.
bool transposes_directly(const ConvolutionShape& shape);
KernelPtr make_transposed_convolution(const ConvolutionShape& shape, const Epilogue& epilogue);

// The second half of a transposed convolution: each pixel's taps are added where they fall.
// float32 [images, spatial..., groups, taps, channels], then as make_convolution, with no weight.
KernelPtr make_overlap_add(Index images, Index groups, Index channels, const Window& window,
                           const Epilogue& epilogue);

// A window that lies wholly in the padding has a maximum of -infinity.
KernelPtr make_pool(Pooling pooling, Index images, Index channels, const Window& window,
                    DType dtype, DType out);
// x -> int64: where each window's first maximum is, or -1. `strides` say what a step along the
// images, the channels and the window's three axes counts for.
KernelPtr make_pool_indices(Index images, Index channels, const Window& window, DType dtype,
                            const std::array<Index, 5>& strides);

// Output i lies at (i * step + start) / divisor of the input. Whole numbers keep ties exact.
struct Sampling {
  double step, start, divisor;
  Index taps;  // 1 for the pixel at the floor of that, 2 for linear and 4 for cubic
  float cubic_coefficient;
  bool exclude_outside;
};
struct ResizedAxis {
  Index size, out;
  Sampling sampling;
};
// [outer, sizes..., inner] -> [outer, outs..., inner], along one axis or two with the same number
// of taps. With more than one tap, the dtype is float32.
KernelPtr make_resize(Index outer, const std::vector<ResizedAxis>& axes, Index inner, DType dtype);

}  // namespace kernelserve
