// Reduces the rows of matrices into one row each, and finds where an extreme came from.
// Part of microkernels.cpp.
#pragma once

#include "microkernels/rows.h"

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
  constexpr Index kShort = 64;
  if (columns == 1 && rows <= kShort) {  // each lane takes a matrix
    each(matrices, [=](Index i) { out[i] = x[i * rows]; });
    for (Index row = 1; row < rows; ++row) {
      each(matrices, [=](Index i) { out[i] = kMerge(out[i], x[i * rows + row]); });
    }
    return;
  }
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
  if (function == Function::multiply) return reduce_with<float, real::multiply>;
  if (function == Function::maximum) return reduce_with<float, real::maximum>;
  if (function == Function::minimum) return reduce_with<float, real::minimum>;
  return nullptr;
}

Reducer<double> double_reduction(Function function) {
  if (function == Function::add) return reduce_with<double, doubles::add>;
  if (function == Function::multiply) return reduce_with<double, doubles::multiply>;
  if (function == Function::maximum) return reduce_with<double, doubles::maximum>;
  if (function == Function::minimum) return reduce_with<double, doubles::minimum>;
  return nullptr;
}

Reducer<Int64> integer_reduction(Function function) {
  if (function == Function::wrapping_add) return reduce_with<Int64, integer::wrapping_add>;
  if (function == Function::wrapping_multiply)
    return reduce_with<Int64, integer::wrapping_multiply>;
  if (function == Function::multiply) return reduce_with<Int64, integer::multiply>;
  if (function == Function::maximum) return reduce_with<Int64, integer::maximum>;
  if (function == Function::minimum) return reduce_with<Int64, integer::minimum>;
  return nullptr;
}

// If there is a NaN, it is the extreme.
template <class T>
KERNELSERVE_INLINE bool is_extreme(T x, T extreme) {
  return (x == extreme) | (x != x);
}

// The first or last place of the extreme, or -1.
template <class T>
KERNELSERVE_INLINE int place_of(const T* x, int count, T extreme, bool last) {
  int place = last ? -1 : count;
  if (last) {
    for (int i = 0; i < count; ++i) {
      const int here = i | -int{!is_extreme(x[i], extreme)};
      place = here > place ? here : place;
    }
    return place;
  }
  for (int i = 0; i < count; ++i) {
    const int here = i + (count & -int{!is_extreme(x[i], extreme)});
    place = here < place ? here : place;
  }
  return place < count ? place : -1;
}

template <class T>
void find(const T* x, Index first_row, Index rows, Index columns, const T* extremes, bool last,
          Int64* found) {
  if (columns == 1) {
    if (!last && *found >= 0) return;
    const int place = place_of(x, static_cast<int>(rows), *extremes, last);
    if (place >= 0) *found = first_row + place;
    return;
  }
  const Int64 open_below = last ? INT64_MAX : 0;
  for (Index row = first_row; row < first_row + rows; ++row, x += columns) {
    each(columns, [=](Index i) {
      const Int64 so_far = found[i];
      const Int64 take = -Int64{is_extreme(x[i], extremes[i]) & (so_far < open_below)};
      found[i] = (row & take) | (so_far & ~take);
    });
  }
}

}  // namespace
}  // namespace kernelserve
