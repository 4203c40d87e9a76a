// Reduces the rows of matrices into one row each. Part of loops.cpp.
#pragma once

#include "loops/rows.h"

namespace kernelserve {
namespace {

// Narrow rows are first merged several abreast, to fill the vectors, and those are then halved.
template <class T, class Merge>
KERNELSERVE_INLINE void merge_rows(const T* x, Index rows, Index columns, T* out, Merge merge) {
  constexpr Index kWide = 128, kFew = 16;
  const Index count = rows * columns;
  if (count <= kFew) {
    for (Index column = 0; column < columns; ++column) {
      T total = x[column];
      for (Index at = column + columns; at < count; at += columns) total = merge(total, x[at]);
      out[column] = total;
    }
    return;
  }
  alignas(64) T wide[kWide];
  const Index abreast = columns >= kWide ? 1 : count < kWide ? rows : kWide / columns;
  const Index width = abreast * columns;
  T* totals = abreast == 1 ? out : wide;
  each(width, [=](Index i) { totals[i] = x[i]; });
  for (Index at = width; at < count; at += width) {
    each(count - at < width ? count - at : width,
         [=](Index i) { totals[i] = merge(totals[i], x[at + i]); });
  }
  for (Index left = abreast; left > 1; left -= left / 2) {
    const T* upper = totals + (left - left / 2) * columns;
    T* to = left == 2 ? out : totals;
    each(left / 2 * columns, [=](Index i) { to[i] = merge(totals[i], upper[i]); });
  }
}

template <class T, T (*kMerge)(T, T)>
[[gnu::flatten]] void reduce_with(const T* x, Index matrices, Index rows, Index columns, T* out) {
  for (Index matrix = 0; matrix < matrices; ++matrix) {
    merge_rows(x + matrix * rows * columns, rows, columns, out + matrix * columns,
               [](T a, T b) { return kMerge(a, b); });
  }
}

void reduce_sums(const float* x, Index matrices, Index rows, Index columns, float* out) {
  for (Index matrix = 0; matrix < matrices; ++matrix) {
    sum_rows(x + matrix * rows * columns, rows, columns, out + matrix * columns);
  }
}

Reducer<float> real_reduction(Function function) {
  if (function == Function::add) return reduce_sums;
  return nullptr;
}

Reducer<Int64> integer_reduction(Function function) {
  if (function == Function::wrapping_add) return reduce_with<Int64, integer::wrapping_add>;
  return nullptr;
}

}  // namespace
}  // namespace kernelserve
