// Reductions over one axis, and softmax over the last. oneDNN has only reference kernels for most
// reductions, and its softmax loses NaN.
#include "core/threads.h"
#include "kernels/function_kernel.h"
#include "kernels/kernels.h"
#include "kernels/numbers.h"

namespace kernelserve {
namespace {

constexpr Index kPiece = 4096;  // elements that a worker handles at a time
// A float32 sum of this many terms in a row loses next to nothing.
constexpr Index kLongestChain = 64;

// Small matrices are reduced a piece's worth at a time.
template <class T>
void reduce_small(Reducer<T> reduction, Source x, Index outer, Index axis, Index inner, T* out) {
  const Index size = axis * inner, group = kPiece / size;
  parallel_for(outer, (size + 32) * kCostPerElement, [&](Index begin, Index end, int) {
    alignas(kCacheLine) T scratch[kPiece];
    for (Index at = begin; at < end; at += group) {
      const Index matrices = std::min(group, end - at);
      reduction(read_as(x + at * size, matrices * size, scratch), matrices, axis, inner,
                out + at * inner);
    }
  });
}

// Narrow rows are reduced a piece at a time, and wide ones a strip of columns at a time.
template <class T>
void reduce_part(Function function, Source x, Index rows, Index inner, Index columns, T* out,
                 T* scratch) {
  const NumberMicrokernels<T>& vector = microkernels_for<T>();
  if (rows * inner <= kPiece) {
    vector.reduction(function)(read_as(x, rows * inner, scratch), 1, rows, inner, out);
    return;
  }
  vector.convert(x, {kDType<T>, out}, columns);
  for (Index row = 1; row < rows; ++row) {
    const Run<T> operands[] = {{out, columns},
                               {read_as(x + row * inner, columns, scratch), columns}};
    vector.apply(function, operands, out, columns);
  }
}

// A long axis is reduced in parts and the parts reduced again. That bounds the rounding error, and
// gives a result that does not depend on the number of threads.
template <class T>
void reduce(Function function, Source x, Index outer, Index axis, Index inner, T* out) {
  if (axis * inner <= kPiece) {
    return reduce_small(microkernels_for<T>().reduction(function), x, outer, axis, inner, out);
  }
  const Index part_rows = std::min(axis, std::max(kLongestChain, kPiece / inner));
  const Index parts = ceil_div(axis, part_rows), strips = ceil_div(inner, kPiece);
  const Block partial(parts > 1 ? outer * parts * inner * sizeof(T) : 0);
  T* totals = parts > 1 ? partial.data<T>() : out;

  const Index cost = (part_rows * std::min(inner, kPiece) + 32) * kCostPerElement;
  parallel_for(outer * parts * strips, cost, [&](Index begin, Index end, int) {
    alignas(kCacheLine) T scratch[kPiece];
    for (Index task = begin; task < end; ++task) {
      const Index part = task / strips, column = task % strips * kPiece;
      const Index row = part % parts * part_rows;
      reduce_part(function, x + ((part / parts * axis + row) * inner + column),
                  std::min(part_rows, axis - row), inner, std::min(kPiece, inner - column),
                  totals + part * inner + column, scratch);
    }
  });
  if (parts > 1) reduce(function, {kDType<T>, totals}, outer, parts, inner, out);
}

template <class T>
KernelPtr reduce_kernel(Function function, Index outer, Index axis, Index inner, DType dtype) {
  if (!microkernels_for<T>().reduction(function) || (kIsExact<T> && is_float(dtype))) {
    throw std::invalid_argument(std::string("cannot reduce these by ") +
                                signature_of(function).name);
  }
  const bool is_sum = function == Function::add || function == Function::wrapping_add;
  return function_kernel(
      is_sum ? "kernelserve:sum" : "kernelserve:reduce", [=](Arguments& arguments) {
        const Target out = arguments.allocate(0, kDType<T>, outer * inner);
        reduce(function, arguments[0].source(dtype), outer, axis, inner, static_cast<T*>(out.data));
      });
}

}  // namespace

KernelPtr make_reduce(Function function, Index outer, Index axis, Index inner, DType dtype,
                      DType arithmetic) {
  return with_number(arithmetic, [&](auto zero) {
    return reduce_kernel<decltype(zero)>(function, outer, axis, inner, dtype);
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
                     microkernels().softmax(x, result, count / columns, columns, logarithm);
                     store_floats(result, out + at, count);
                   }
                 });
  });
}

}  // namespace kernelserve
