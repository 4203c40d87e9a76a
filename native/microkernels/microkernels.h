// Our microkernels. They are single-threaded, see only pointers and counts, and exist once for
// each instruction set.
#pragma once

#include "microkernels/functions.h"

namespace kernelserve {

// Numbers that start over after `period` of them.
template <class T>
struct Run {
  const T* data;
  Index period;
};
using Floats = Run<float>;

// How eight neighbouring elements of a broadcast come from its source. They always lie within two
// windows of eight; lanes 0-7 pick from the first window and 8-15 from the second.
struct Shuffle {
  static constexpr int kLanes = 8;
  std::int32_t lanes[kLanes];
  std::int32_t windows[2];
};

// A block of rows that are `stride` floats apart.
template <class Float>
struct Rows {
  Float* data;
  Index stride;
};

// Rows of any dtype that are `stride` elements apart.
template <class Elements>
struct Strided {
  Elements first;
  Index stride;
};

// Turns the exact sums of an integer GEMM into real values: (sum - row term - column term) * column
// scale.
struct Dequantization {
  const std::int32_t* row_sums;  // null if y has no zero points
  const std::int32_t* column_sums;
  const float *column_scales, *y_zero_points;
  double x_zero_point, k;
};

struct AttentionTask;  // in attention_task.h
struct LoneQuery;      // likewise

// The sum and the sum of squares of the distances from some origin.
struct Deviations {
  double sum, squares;
};

// (x - mean - mean_rest) * inverse_deviation; the rest is what a float cannot hold of the mean.
struct Normalization {
  float mean, mean_rest, inverse_deviation;
};

// A scale and a bias, either of which may be null, for each run of `positions` elements.
struct Channels {
  const float *scale, *bias;
  Index positions, first_position;
};

struct Extremes {
  float lowest, highest;
};

struct Moments {
  float mean, variance;

  // Whether the variance may be no more than the mean's own rounding error or overflow, as it is
  // for a constant row. Normalising would magnify that error.
  KERNELSERVE_INLINE bool is_doubtful() const {
    const float error = 0x1p-10f * mean;
    if (variance == 0) return mean != 0 && error * error < 0x1p-80f;  // squares may have vanished
    return !(error * error < variance && variance < __builtin_inff());
  }
};

// One row of LayerNorm's backward pass. grad_scale and grad_bias are added to.
struct NormGradient {
  const float *x, *grad_out, *scale;
  float *grad_x, *grad_scale, *grad_bias;
};

// [matrices, rows, columns] -> [matrices, columns]
template <class T>
using Reducer = void (*)(const T* x, Index matrices, Index rows, Index columns, T* out);

// The microkernels that exist for float, double and Int64.
template <class T>
struct NumberMicrokernels {
  // One side is T. Integer results saturate.
  void (*convert)(Source from, Target to, Index count);
  // An operand's period is 1, `count`, or the one divisor of it that all such operands share.
  // out may be an operand whose period is `count`.
  void (*apply)(Function function, const Run<T>* operands, T* out, Index count);
  void (*shuffle)(const T* source, const Shuffle* shuffles, Index count, T* out);
  // Null for a function that cannot reduce.
  Reducer<T> (*reduction)(Function function);
  // Notes the first or last row that holds each column's extreme. `found` starts as -1, and the
  // rows come in order, a few at a time.
  void (*find)(const T* x, Index first_row, Index rows, Index columns, const T* extremes, bool last,
               Int64* found);
};

struct AdamStep;            // in adam_step.h
struct WindowMicrokernels;  // in windows_table.h
struct GateMicrokernels;    // in gates_table.h
struct DotMicrokernels;     // in dot_gemm_table.h
struct BlockMicrokernels;   // in block_gemm_table.h

struct Microkernels {
  const char* name;
  NumberMicrokernels<float> reals;
  NumberMicrokernels<double> doubles;
  NumberMicrokernels<Int64> integers;
  const WindowMicrokernels* windows;
  const GateMicrokernels* gates;
  const DotMicrokernels* bytes;
  const BlockMicrokernels* blocks;

  // Integers are rounded to nearest even and saturate; NaN becomes 0. It passes through float32.
  void (*convert)(Source from, Target to, Index count);
  // Short for reals.apply.
  void (*unary)(Function function, const float* x, float* out, Index count);
  void (*binary)(Function function, Floats a, Floats b, float* out, Index count);
  // out = alpha * x + y, rounded once. out may be y.
  void (*axpy)(float alpha, Source x, Source y, Target out, Index count);
  // Updates the moments and the parameter, which is rounded once.
  void (*adam)(const AdamStep& step, Source grad, float* first, float* second, Target param,
               Index count);
  // out[rows, columns] = x[rows, K] * y[K, columns], for a float32 or 16-bit y
  void (*gemm)(Rows<const float> x, Index rows, Strided<Source> y, Index k, Index columns,
               Rows<float> out);
  // out = tile + bias + residual, where either may be null. out may be the tile.
  void (*finish_tile)(Rows<const float> tile, const float* bias, Rows<const float> residual,
                      Rows<float> out, Index rows, Index columns);
  // The tile holds the bits of int32s. `out` has 4 or 8 bytes an element, and may be the tile.
  void (*dequantize_tile)(const Dequantization& terms, Rows<const float> tile, Target out,
                          Index out_stride, Index rows, Index columns);
  void (*sum_rows)(const float* x, Index rows, Index columns, float* out);
  void (*softmax)(const float* x, float* out, Index rows, Index columns, bool logarithm);
  // scale and bias may be null, and out may be x.
  Moments (*layer_norm)(const float* x, const float* scale, const float* bias, float* out,
                        Index columns, float epsilon);
  void (*layer_norm_grad)(const NormGradient& row, Index columns, float epsilon);
  void (*attend)(const AttentionTask& task, float* scratch);
  // Reads only the task's options, sizes, keys and values. False if a result is not finite, as a
  // NaN or a fully masked row makes it: `attend` must then decide.
  bool (*attend_lone)(const AttentionTask& task, const LoneQuery* queries, Index count);
  Deviations (*deviations)(const float* x, Index count, float origin);
  // out may be x.
  void (*normalize)(const float* x, Normalization terms, Channels channels, float* out,
                    Index count);
  // Widens extremes that include zero. A NaN ends up in one of them.
  Extremes (*extremes)(const float* x, Index count, Extremes so_far);
  // out = round(x / scale) + zero_point, saturating.
  void (*quantize)(const float* x, float scale, float zero_point, std::uint8_t* out, Index count);
};

// The widest microkernels that this CPU runs, or those that KERNELSERVE_ISA names if they are
// narrower.
const Microkernels& microkernels();

// The elements as floats: where they are if they are float32, and else widened into `scratch`.
KERNELSERVE_INLINE const float* as_floats(Source source, Index count, float* scratch) {
  if (source.dtype == DType::float32) return static_cast<const float*>(source.data);
  microkernels().convert(source, floats(scratch), count);
  return scratch;
}

// Where to compute floats that are bound for `target`; pass them to store_floats afterwards.
KERNELSERVE_INLINE float* floats_for(Target target, float* scratch) {
  return target.dtype == DType::float32 ? static_cast<float*>(target.data) : scratch;
}

KERNELSERVE_INLINE void store_floats(const float* values, Target target, Index count) {
  if (values != target.data) microkernels().convert(floats(values), target, count);
}

}  // namespace kernelserve
