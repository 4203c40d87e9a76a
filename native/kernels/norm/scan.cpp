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
  // A long axis gets narrower strips, which the workers can still share.
  const Index cost_each = 2 * kCostPerElement;
  const Index fitting = kLongestRangeCost / (2 * axis * cost_each) / kCacheLine * kCacheLine;
  const Index width = fitting > 0 ? std::min(fitting, kStrip) : kStrip;
  const Index strips = ceil_div(inner, width);
  parallel_rows(outer * strips, (axis * std::min(inner, width) + 16) * cost_each,
                [&](Index begin, Index end, int) {
                  Index matrix = begin / strips, column = begin % strips * width;
                  for (Index task = begin; task < end; ++task) {
                    body(matrix, column, std::min(width, inner - column));
                    if ((column += width) >= inner) column = 0, ++matrix;
                  }
                });
}

template <class T>
KernelPtr find_kernel(Index outer, Index axis, Index inner, DType dtype, bool last) {
  return function_kernel("kernelserve:find", [=](Arguments& arguments) {
    auto* out = static_cast<Int64*>(arguments.allocate(0, DType::int64, outer * inner).data);
    const auto find = microkernels_for<T>().find;
    for_each_strip(outer, axis, inner, [&](Index matrix, Index column, Index columns) {
      alignas(kCacheLine) T scratch[2 * kStrip];
      const Source x = arguments[0].source(dtype) + (matrix * axis * inner + column);
      const Index at = matrix * inner + column;
      std::fill_n(out + at, columns, -1);
      const Index step = columns == inner ? ceil_div(kStrip, inner) : 1;  // rows at a time
      in_stages(axis, step * (kStage / kStrip), [&](Index begin, Index end) {
        for (Index row = begin; row < end; row += step) {
          const Index rows = std::min(step, end - row);
          find(read_as(x + row * inner, rows * columns, scratch), row, rows, columns,
               arguments[1].as<T>() + at, last, out + at);
        }
      });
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
          in_stages(axis, kStage, [&](Index row, Index end) {
            for (Index at = top + row * step; row < end; ++row, at += step)
              out[at] = add(total, x[at]);
          });
        }
        return;
      }
      Total totals[kStrip];
      std::fill_n(totals, columns, 0);
      in_stages(axis, kStage / kStrip, [&](Index row, Index end) {
        for (Index at = start + row * step; row < end; ++row, at += step) {
          for (Index i = 0; i < columns; ++i) out[at + i] = add(totals[i], x[at + i]);
        }
      });
    });
  });
}

}  // namespace

KernelPtr make_find(Index outer, Index axis, Index inner, DType dtype, bool last) {
  return with_number(is_float(dtype) ? dtype : DType::int64, [&](auto zero) {
    return find_kernel<decltype(zero)>(outer, axis, inner, dtype, last);
  });
}

KernelPtr make_cumsum(Index outer, Index axis, Index inner, DType dtype, bool exclusive,
                      bool reverse) {
  return with_number(dtype, [&](auto zero) {
    using T = decltype(zero);
    using Total = std::conditional_t<kIsExact<T>, std::uint64_t, double>;
    return cumsum_kernel<T, Total>(outer, axis, inner, exclusive, reverse);
  });
}

}  // namespace kernelserve
