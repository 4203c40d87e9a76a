// Sums and products of int64s, whose totals may leave 64 bits on the way and come back.
#include "core/threads.h"
#include "kernels/function_kernel.h"
#include "kernels/numbers.h"
#include "kernels/tiling.h"

namespace kernelserve {
namespace {

constexpr Index kStrip = 64;  // columns that are summed side by side

// Two products can overflow even 128 bits, so the laps are counted.
class ProductSum {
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

// Down a few rows at a time, which stay in the cache while each column's sum stays in registers.
constexpr Index kBand = 64;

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
      for (Index band = 0; band < axis; band += kBand) {
        for (Index column = 0; column < columns; ++column) {
          Int128 sum = sums[column];
          for (Index row = band; row < std::min(axis, band + kBand); ++row) {
            sum += x[row * inner + column];
          }
          sums[column] = sum;
        }
      }
      std::transform(sums, sums + columns, out + matrix * inner + first, saturated);
    };
    parallel_for(outer * strips, (axis + 8) * std::min(inner, kStrip) * 4 * kCostPerElement,
                 [&](Index begin, Index end, int) {
                   for (Index task = begin; task < end; ++task) {
                     sum_strip(task / strips, task % strips * kStrip);
                   }
                 });
  });
}

KernelPtr make_wide_product(const ProductShape& shape, DType out_dtype) {
  const product::Tiling tiling(shape, Function::identity, DType::float32, out_dtype);
  const Strides x_strides = tiling.x_strides(), y_strides = tiling.y_strides();
  const Index strips = ceil_div(shape.columns, kStrip), depth = shape.depth;
  return function_kernel("kernelserve:integer_product", [=](Arguments& arguments) {
    const Target out = tiling.allocate(arguments);
    const auto multiply_strip = [&](Index batch, Index row, Index first) {
      const Int64* x = arguments[0].as<Int64>() + tiling.x_matrix(batch) * shape.rows * depth +
                       row * x_strides.row;
      const Int64* y = arguments[1].as<Int64>() + tiling.y_matrix(batch) * depth * shape.columns +
                       first * y_strides.column;
      const Index columns = std::min(kStrip, shape.columns - first);
      ProductSum sums[kStrip];
      for (Index band = 0; band < depth; band += kBand) {
        for (Index column = 0; column < columns; ++column) {
          ProductSum sum = sums[column];
          for (Index k = band; k < std::min(depth, band + kBand); ++k) {
            sum.add(x[k * x_strides.column], y[k * y_strides.row + column * y_strides.column]);
          }
          sums[column] = sum;
        }
      }
      Int64 totals[kStrip];
      std::transform(sums, sums + columns, totals, std::mem_fn(&ProductSum::total));
      store(totals, out + tiling.offset({batch, row, 1, first, columns}), columns);
    };
    parallel_for(tiling.batches() * shape.rows * strips,
                 (depth * std::min(shape.columns, kStrip) + kStrip) * 8 * kCostPerElement,
                 [&](Index begin, Index end, int) {
                   for (Index task = begin; task < end; ++task) {
                     const Index row = task / strips;
                     multiply_strip(row / shape.rows, row % shape.rows, task % strips * kStrip);
                   }
                 });
  });
}

}  // namespace kernelserve
