// Walks along one axis in order: to find where an extreme lies, and for running sums.
#include "core/threads.h"
#include "kernels/function_kernel.h"
#include "kernels/kernels.h"
#include "kernels/numbers.h"

namespace kernelserve {
namespace {

constexpr Index kStrip = 1024;  // columns that are walked side by side

// Calls body(matrix, first column, columns) for the strips of [outer, axis, inner].
template <class Body>
void for_each_strip(Index outer, Index axis, Index inner, const Body& body) {
  const Index strips = ceil_div(inner, kStrip);
  parallel_for(outer * strips, (axis * std::min(inner, kStrip) + 16) * 2 * kCostPerElement,
               [&](Index begin, Index end, int) {
                 Index matrix = begin / strips, column = begin % strips * kStrip;
                 for (Index task = begin; task < end; ++task) {
                   body(matrix, column, std::min(kStrip, inner - column));
                   if ((column += kStrip) >= inner) column = 0, ++matrix;
                 }
               });
}

template <class T>
KernelPtr find_kernel(Index outer, Index axis, Index inner, DType dtype, bool last) {
  const Index step = ceil_div(kStrip, inner);  // rows at a time; several only if they are whole
  return function_kernel("kernelserve:find", [=](Arguments& arguments) {
    auto* out = static_cast<Int64*>(arguments.allocate(0, DType::int64, outer * inner).data);
    const auto find = loops_for<T>().find;
    for_each_strip(outer, axis, inner, [&](Index matrix, Index column, Index columns) {
      alignas(kCacheLine) T scratch[2 * kStrip];
      const Source x = arguments[0].source(dtype) + (matrix * axis * inner + column);
      const Index at = matrix * inner + column;
      std::fill_n(out + at, columns, -1);
      for (Index row = 0; row < axis; row += step) {
        const Index rows = std::min(step, axis - row);
        find(read_as(x + row * inner, rows * columns, scratch), row, rows, columns,
             arguments[1].as<T>() + at, last, out + at);
      }
    });
  });
}

// Totals are doubles, which do not drift, or unsigned, which wrap.
template <class T, class Total>
KernelPtr cumsum_kernel(Index outer, Index axis, Index inner, bool exclusive, bool reverse) {
  constexpr Index kNarrow = 4;  // so few columns go one by one, with the total in a register
  const Index step = reverse ? -inner : inner;
  const auto add = [=](Total& total, T x) {
    const Total before = total;
    total += static_cast<Total>(x);
    return static_cast<T>(exclusive ? before : total);
  };
  return function_kernel("kernelserve:cumsum", [=](Arguments& arguments) {
    auto* out = static_cast<T*>(arguments.allocate(0, kDType<T>, outer * axis * inner).data);
    const T* x = arguments[0].as<T>();
    for_each_strip(outer, axis, inner, [&](Index matrix, Index first, Index columns) {
      const Index start = (matrix * axis + (reverse ? axis - 1 : 0)) * inner + first;
      if (columns < kNarrow) {
        for (Index top = start; top < start + columns; ++top) {
          Total total = 0;
          for (Index row = 0, at = top; row < axis; ++row, at += step) out[at] = add(total, x[at]);
        }
        return;
      }
      Total totals[kStrip];
      std::fill_n(totals, columns, 0);
      for (Index row = 0, at = start; row < axis; ++row, at += step) {
        for (Index i = 0; i < columns; ++i) out[at + i] = add(totals[i], x[at + i]);
      }
    });
  });
}

}  // namespace

KernelPtr make_find(Index outer, Index axis, Index inner, DType dtype, bool last) {
  return (is_float(dtype) ? find_kernel<float> : find_kernel<Int64>)(outer, axis, inner, dtype,
                                                                     last);
}

KernelPtr make_cumsum(Index outer, Index axis, Index inner, DType dtype, bool exclusive,
                      bool reverse) {
  const auto make =
      is_float(dtype) ? cumsum_kernel<float, double> : cumsum_kernel<Int64, std::uint64_t>;
  return make(outer, axis, inner, exclusive, reverse);
}

}  // namespace kernelserve
