// GEMMs of float64s and of int64s, and sums of int64s. An integer total may leave 64 bits
// on the way and come back.
#include "core/threads.h"
#include "kernels/function_kernel.h"
#include "kernels/gemm/tiling.h"
#include "kernels/numbers.h"

namespace kernelserve {
namespace {

constexpr Index kStrip = 64;  // columns that are summed side by side

// Two products can overflow even 128 bits, so the laps are counted.
class IntegerSum {
 public:
  void add(Int64 x, Int64 y) {
    const Int128 term = Int128{x} * y;
    if (__builtin_add_overflow(sum_, term, &sum_)) laps_ += term < 0 ? -1 : 1;
  }
  Int64 total() const { return laps_ == 0 ? saturated(sum_) : laps_ < 0 ? INT64_MIN : INT64_MAX; }

 private:
  Int128 sum_ = 0;
  Int64 laps_ = 0;
};

class DoubleSum {
 public:
  void add(double x, double y) { sum_ += x * y; }
  double total() const { return sum_; }

 private:
  double sum_ = 0;
};

// Down a few rows at a time, which stay in the cache while each column's sum stays in registers.
constexpr Index kBand = 64;

template <class T, class Sum>
KernelPtr matmul_kernel(const MatmulShape& shape, DType out_dtype) {
  const matmul::Tiling tiling(shape, Function::identity, DType::float32, out_dtype);
  const Strides x_strides = tiling.x_strides(), y_strides = tiling.y_strides();
  const Index strips = ceil_div(shape.n, kStrip), k = shape.k;
  const char* name = kIsExact<T> ? "kernelserve:integer_product" : "kernelserve:float64_product";
  return function_kernel(name, [=](Arguments& arguments) {
    const Target out = tiling.allocate(arguments);
    const auto multiply_strip = [&](Index batch, Index row, Index first) {
      const T* x =
          arguments[0].as<T>() + tiling.x_matrix(batch) * shape.m * k + row * x_strides.row;
      const T* y =
          arguments[1].as<T>() + tiling.y_matrix(batch) * k * shape.n + first * y_strides.column;
      const Index columns = std::min(kStrip, shape.n - first);
      Sum sums[kStrip];
      in_stages(k, kStage / kStrip, [&](Index band, Index end) {
        for (; band < end; band += kBand) {
          for (Index column = 0; column < columns; ++column) {
            Sum sum = sums[column];
            for (Index p = band; p < std::min(end, band + kBand); ++p) {
              sum.add(x[p * x_strides.column], y[p * y_strides.row + column * y_strides.column]);
            }
            sums[column] = sum;
          }
        }
      });
      T totals[kStrip];
      std::transform(sums, sums + columns, totals, std::mem_fn(&Sum::total));
      store(totals, out + tiling.offset({batch, row, 1, first, columns}), columns);
    };
    parallel_rows(tiling.batches() * shape.m * strips,
                  (k * std::min(shape.n, kStrip) + kStrip) * 8 * kCostPerElement,
                  [&](Index begin, Index end, int) {
                    for (Index task = begin; task < end; ++task) {
                      const Index row = task / strips;
                      multiply_strip(row / shape.m, row % shape.m, task % strips * kStrip);
                    }
                  });
  });
}

}  // namespace

KernelPtr make_wide_sum(Index outer, Index axis, Index inner) {
  const Index strips = ceil_div(inner, kStrip);
  return function_kernel("kernelserve:sum", [=](Arguments& arguments) {
    auto* out = static_cast<Int64*>(arguments.allocate(0, DType::int64, outer * inner).data);
    const auto sum_strip = [&](Index matrix, Index first) {
      const Int64* x = arguments[0].as<Int64>() + matrix * axis * inner + first;
      const Index columns = std::min(kStrip, inner - first);
      Int128 sums[kStrip];
      std::fill_n(sums, columns, 0);
      in_stages(axis, kStage / kStrip, [&](Index band, Index end) {
        for (; band < end; band += kBand) {
          for (Index column = 0; column < columns; ++column) {
            Int128 sum = sums[column];
            for (Index row = band; row < std::min(end, band + kBand); ++row) {
              sum += x[row * inner + column];
            }
            sums[column] = sum;
          }
        }
      });
      std::transform(sums, sums + columns, out + matrix * inner + first, saturated);
    };
    parallel_rows(outer * strips, (axis + 8) * std::min(inner, kStrip) * 4 * kCostPerElement,
                  [&](Index begin, Index end, int) {
                    for (Index task = begin; task < end; ++task) {
                      sum_strip(task / strips, task % strips * kStrip);
                    }
                  });
  });
}

KernelPtr make_wide_matmul(const MatmulShape& shape, DType out) {
  if (shape.x.dtype == DType::float64) return matmul_kernel<double, DoubleSum>(shape, out);
  return matmul_kernel<Int64, IntegerSum>(shape, out);
}

}  // namespace kernelserve
