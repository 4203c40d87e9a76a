// Every kernel, by the function that builds it. The operators have checked the shapes, and never
// build one with nothing to compute. Indices are int64; run-time scalars and scales are float32.
#pragma once

#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "core/kernel.h"
#include "microkernels/microkernels.h"

namespace kernelserve {

using Shape = std::vector<Index>;

inline Index element_count(const Shape& shape) {
  Index count = 1;
  for (const Index size : shape) count *= size;
  return count;
}

// An elementwise formula. Its values are numbered: the inputs, then `literals`, then the result of
// each instruction, which applies a function to earlier values. The last value is the output.
using Instruction = std::pair<Function, std::vector<int>>;
struct Formula {
  std::vector<Instruction> instructions;
  std::vector<Int64> literals;  // of int64s, or the bits of float64s. A float32 is an input.
  DType arithmetic;             // what it is computed in: float32, float64 or int64
};
// Every input's shape has the output's rank, with 1 where it is broadcast.
KernelPtr make_map(const Formula& formula, const std::vector<DType>& dtypes,
                   const std::vector<Shape>& shapes, const Shape& shape, DType out);

// Converts an input of any size, as ndarray.astype does.
KernelPtr make_cast(DType from, DType to);

// Where the elements of one input go. Offsets and strides count elements.
struct Placement {
  Shape shape;
  Index from_offset;
  Shape from_strides;
  Index to_offset;
  Shape to_strides;
};
// What the placements leave uncovered is zero.
KernelPtr make_copy(const std::vector<Placement>& placements, DType dtype, Index count);

// table, ids -> the table's rows.
KernelPtr make_gather(Index height, Index width, DType dtype, DType out);
// Refuses indices outside [0, height), which it calls `what`. No output.
KernelPtr make_check_rows(const std::string& what, Index height);

// [outer, axis, inner] -> [outer, inner], by a function that microkernels/reductions.h lists. It is
// computed and stored in `arithmetic`.
KernelPtr make_reduce(Function function, Index outer, Index axis, Index inner, DType dtype,
                      DType arithmetic);
// The same for a sum of int64s, which saturates only if the total does not fit.
KernelPtr make_wide_sum(Index outer, Index axis, Index inner);
// [outer, axis, inner] and its [outer, inner] maxima or minima from make_reduce -> int64 places.
KernelPtr make_find(Index outer, Index axis, Index inner, DType dtype, bool last);
// Running sums along [outer, axis, inner], of float32, float64 or, wrapping, of int64.
KernelPtr make_cumsum(Index outer, Index axis, Index inner, DType dtype, bool exclusive,
                      bool reverse);
KernelPtr make_softmax(Index rows, Index columns, DType dtype, DType out, bool logarithm);

// x, scale?, bias? -> out?, mean?, variance?
KernelPtr make_layer_norm(Index rows, Index columns, DType dtype, DType out, bool has_scale,
                          bool has_bias, float epsilon);
// x, grad_out, scale -> grad_x?, and float32 grad_scale?, grad_bias?
KernelPtr make_layer_norm_grad(Index rows, Index columns, DType dtype, DType grad_out, DType out,
                               float epsilon);

// One side of a GEMM. `batch` has the result's batch rank, with 1 where it is broadcast.
struct MatmulOperand {
  DType dtype;
  Shape batch;
  bool transposed;
};
// y is quantised in blocks of `size` along K. It is uint8 [N, blocks, size * bits / 8], with scales
// [N, blocks]. Zero points are floats like those, or uint8 with each row's codes side by side.
// With no bits, y is floats, which are quantised as they are packed.
struct BlockQuantization {
  Index bits, size;
  DType scales;
  std::optional<DType> zero_points;
};
struct MatmulShape {
  MatmulOperand x, y;
  Index m, k, n;  // [m, k] times [k, n]
  bool y_may_be_resident;
  DType precision = DType::float32;  // to which a float32 GEMM may round its factors
  std::optional<BlockQuantization> blocks = std::nullopt;
};
// x, y, bias?, residual?, x_scale?, x_zero_point?, y_scale?, y_zero_point? -> out
// bias is float32 [columns]; residual is shaped like the output. An 8-bit x needs an 8-bit y,
// whose scale and zero point may be one for each column.
KernelPtr make_matmul(const MatmulShape& shape, Function activation, DType residual, DType out);
// ids?, y, y_scale?, y_zero_point? -> float32 [ids, K]: those columns of y, or else all, from the
// pack that this GEMM reads. So a tied embedding needs no table. Null if the pack cannot be read.
KernelPtr make_weight_columns(const MatmulShape& shape);
// x, y -> out, for two float64s or two int64s. Those saturate only if a total does not fit.
KernelPtr make_wide_matmul(const MatmulShape& shape, DType out);

// alpha, x, y, x's rows?, y's rows? -> y + sign * alpha * x. With no `out`, y is a variable and
// is updated where it is. Rows have been checked against `height`. For a float64 result, alpha and
// the arithmetic are float64.
KernelPtr make_axpy(float sign, DType x, DType y, std::optional<DType> out, Index height,
                    Index width);
// rows, values, rows, values, ... -> sorted unique rows, and the sum for each.
KernelPtr make_merge_rows(const std::vector<DType>& dtypes, DType out, Index height, Index width);
// The same two for int64s, saturating: alpha?, y?, y's rows?, rows, values, rows, values, ...
// With y, -> y + sign * alpha * the rows. Without, -> their sums, and the sorted unique rows.
KernelPtr make_exact_rows(int sign, DType out, Index height, Index width);

}  // namespace kernelserve
