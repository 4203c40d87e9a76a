// What happens to a GEMM's tile while it is still in the cache. Part of microkernels.cpp.
#pragma once

#include "microkernels/rows.h"

namespace kernelserve {
namespace {

[[gnu::flatten]] void finish_tile(Rows<const float> tile, const float* bias,
                                  Rows<const float> residual, Rows<float> out, Index rows,
                                  Index columns) {
  // The rows lie too far apart for the processor to see the next one coming.
  constexpr Index kAhead = 4, kLineFloats = 16;
  for (Index row = 0; row < rows; ++row) {
    for (Index at = 0; row + kAhead < rows && at < columns; at += kLineFloats) {
      __builtin_prefetch(out.data + (row + kAhead) * out.stride + at, 1);
      if (residual.data) __builtin_prefetch(residual.data + (row + kAhead) * residual.stride + at);
    }
    across(columns, [=](auto get, auto put) {
      auto values = get(tile.data + row * tile.stride);
      if (bias) values += get(bias);
      if (residual.data) values += get(residual.data + row * residual.stride);
      put(out.data + row * out.stride, values);
    });
  }
}

// Doubles hold these integers exactly.
template <class Out, class Narrow>
void dequantize_as(const Dequantization& terms, Rows<const float> tile, void* out, Index out_stride,
                   Index rows, Index columns, const Narrow& narrow) {
  const std::int32_t* column_sums = terms.column_sums;
  const float *scales = terms.column_scales, *y_zeros = terms.y_zero_points;
  const double x_zero = terms.x_zero_point;
  for (Index row = 0; row < rows; ++row) {
    const float* sums = tile.data + row * tile.stride;
    Out* values = static_cast<Out*>(out) + row * out_stride;
    const auto centred = [=](Index i) {
      return static_cast<std::int32_t>(bits_of(sums[i])) - x_zero * column_sums[i];
    };
    if (terms.row_sums) {
      const double row_sum = terms.row_sums[row] - terms.k * x_zero;
      each(columns,
           [=](Index i) { values[i] = narrow((centred(i) - y_zeros[i] * row_sum) * scales[i]); });
    } else {
      each(columns, [=](Index i) { values[i] = narrow(centred(i) * scales[i]); });
    }
  }
}

// Whether zero points are whole bytes, and K so small that an int32 holds every centred sum.
bool fits_int32(const Dequantization& terms, Index columns) {
  const auto is_byte = [](float x, float lowest) {
    return (x >= lowest) & (x <= lowest + 255) & (x + kRounder - kRounder == x);
  };
  const auto x_zero = static_cast<float>(terms.x_zero_point);
  int fits =
      terms.k <= INT32_MAX / (255 * 255) && x_zero == terms.x_zero_point && is_byte(x_zero, 0);
  for (Index i = 0; terms.row_sums && i < columns; ++i)
    fits &= is_byte(terms.y_zero_points[i], -128);
  return fits;
}

// The usual case, at twice the lanes of doubles. Terms may wrap around, but their total does not.
void dequantize_in_int32(const Dequantization& terms, Rows<const float> tile, Rows<float> out,
                         Index rows, Index columns) {
  using Unsigned = std::uint32_t __attribute__((vector_size(sizeof(Vector))));
  using Signed = std::int32_t __attribute__((vector_size(sizeof(Vector))));
  const auto x_zero = static_cast<std::uint32_t>(terms.x_zero_point);
  const auto row_offset = static_cast<std::uint32_t>(terms.k) * x_zero;
  const std::int32_t* row_sums = terms.row_sums;
  for (Index i = 0; i < columns; i += kLanes) {
    Unsigned column_terms;
    __builtin_memcpy(&column_terms, terms.column_sums + i, sizeof column_terms);
    column_terms *= x_zero;
    const Vector scales = load(terms.column_scales + i);
    const Vector y_zeros = row_sums ? load(terms.y_zero_points + i) : Vector{};
    const auto whole_y_zeros = Unsigned(__builtin_convertvector(y_zeros, Signed));
    for (Index row = 0; row < rows; ++row) {
      Unsigned centred = Unsigned(load(tile.data + row * tile.stride + i)) - column_terms;
      if (row_sums) centred -= whole_y_zeros * (row_sums[row] - row_offset);
      const Vector real = __builtin_convertvector(Signed(centred), Vector) * scales;
      __builtin_memcpy(out.data + row * out.stride + i, &real, sizeof real);
    }
  }
}

template <class T, T kHighest>
T nearest(double x) {
  constexpr double kBound = static_cast<double>(kHighest / 2 + 1) * 2;
  const double whole = __builtin_rint(x == x ? x : 0);
  return whole >= kBound ? kHighest : static_cast<T>(whole < -kBound ? -kBound : whole);
}

void dequantize_tile(const Dequantization& terms, Rows<const float> tile, Target out, Index stride,
                     Index rows, Index columns) {
  const auto as = [&](auto narrow) {
    dequantize_as<decltype(narrow(0.0))>(terms, tile, out.data, stride, rows, columns, narrow);
  };
  switch (out.dtype) {
    case DType::int32:
      return as([](double x) { return nearest<std::int32_t, INT32_MAX>(x); });
    case DType::int64:
      return as([](double x) { return nearest<std::int64_t, INT64_MAX>(x); });
    case DType::float64:
      return as([](double x) { return x; });
    case DType::float32:
      if (columns % kLanes == 0 && fits_int32(terms, columns)) {
        return dequantize_in_int32(terms, tile, {static_cast<float*>(out.data), stride}, rows,
                                   columns);
      }
      return as([](double x) { return static_cast<float>(x); });
    case DType::bfloat16:
    case DType::float16:
    case DType::int8:
    case DType::uint8:
    case DType::boolean:
      __builtin_trap();  // these pass through a float32 tile
  }
}

}  // namespace
}  // namespace kernelserve
