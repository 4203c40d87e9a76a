// Sums over one axis, and softmax over the last. oneDNN has only reference kernels for most sums,
// and its softmax loses NaN.
#include "core/threads.h"
#include "kernels/function_kernel.h"
#include "kernels/kernels.h"

namespace kernelserve {
namespace {

constexpr Index kPiece = 4096;  // floats that a worker handles at a time
// A float32 sum of this many terms in a row loses next to nothing.
constexpr Index kLongestChain = 64;

// Narrow rows are summed a piece at a time, and wide ones a strip of columns at a time.
void sum_part(Source x, Index rows, Index inner, Index columns, float* out, float* scratch) {
  if (rows * inner <= kPiece) {
    loops().sum_rows(as_floats(x, rows * inner, scratch), rows, inner, out);
    return;
  }
  loops().convert(x, floats(out), columns);
  for (Index row = 1; row < rows; ++row) {
    loops().axpy(1, x + row * inner, floats(out), floats(out), columns);
  }
}

// A long axis is summed in parts and the parts summed again. That bounds the rounding error, and
// gives a result that does not depend on the number of threads.
void sum_axis(Source x, Index outer, Index axis, Index inner, float* out) {
  const Index part_rows = std::min(axis, std::max(kLongestChain, kPiece / inner));
  const Index parts = ceil_div(axis, part_rows), strips = ceil_div(inner, kPiece);
  const Block partial(parts > 1 ? outer * parts * inner * sizeof(float) : 0);
  float* sums = parts > 1 ? partial.data<float>() : out;

  const Index cost = (part_rows * std::min(inner, kPiece) + 32) * kCostPerElement;
  parallel_for(outer * parts * strips, cost, [&](Index begin, Index end, int) {
    float scratch[kPiece];
    for (Index task = begin; task < end; ++task) {
      const Index part = task / strips, column = task % strips * kPiece;
      const Index row = part % parts * part_rows;
      sum_part(x + ((part / parts * axis + row) * inner + column), std::min(part_rows, axis - row),
               inner, std::min(kPiece, inner - column), sums + part * inner + column, scratch);
    }
  });
  if (parts > 1) sum_axis(floats(sums), outer, parts, inner, out);
}

}  // namespace

KernelPtr make_sum(Index outer, Index axis, Index inner, DType dtype) {
  return function_kernel("kernelserve:sum", [=](Arguments& arguments) {
    const Target out = arguments.allocate(0, DType::float32, outer * inner);
    sum_axis(arguments[0].source(dtype), outer, axis, inner, static_cast<float*>(out.data));
  });
}

KernelPtr make_softmax(Index rows, Index columns, DType dtype, DType out_dtype, bool logarithm) {
  const Index block_rows = ceil_div(kPiece / 2, columns), block = block_rows * columns;
  return function_kernel("kernelserve:softmax", [=](Arguments& arguments) {
    const Target out = arguments.allocate(0, out_dtype, rows * columns);
    const Scratch scratches(block * sizeof(float));
    parallel_for(ceil_div(rows, block_rows), 6 * block * kCostPerElement,
                 [&](Index begin, Index end, int worker) {
                   float* scratch = scratches.of<float>(worker);
                   for (Index at = begin * block; at < end * block; at += block) {
                     const Index count = std::min(block, rows * columns - at);
                     const float* x = as_floats(arguments[0].source(dtype) + at, count, scratch);
                     float* result = floats_for(out + at, scratch);
                     loops().softmax(x, result, count / columns, columns, logarithm);
                     store_floats(result, out + at, count);
                   }
                 });
  });
}

}  // namespace kernelserve
