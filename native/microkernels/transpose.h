// Transposition in registers. Part of microkernels.cpp.
#pragma once

#include <utility>

#include "microkernels/rows.h"

namespace kernelserve {
namespace {

using Integers = std::int32_t __attribute__((vector_size(sizeof(Vector))));

template <int... kLane>
constexpr Integers numbered(std::integer_sequence<int, kLane...>) {
  return Integers{kLane...};
}
constexpr Integers kLaneNumbers = numbered(std::make_integer_sequence<int, kLanes>{});

KERNELSERVE_INLINE void store(float* to, Vector values) {
  __builtin_memcpy(to, &values, sizeof values);
}

// The first `count` lanes; the others are zero, and their memory is not touched.
KERNELSERVE_INLINE Vector load_first(const float* x, Index count) {
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1 << count) - 1, x);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(x, reinterpret_cast<__m256i>(kLaneNumbers < static_cast<int>(count)));
#else
  Vector values{};
  for (Index lane = 0; lane < count; ++lane) values[lane] = x[lane];
  return values;
#endif
}

KERNELSERVE_INLINE void store_first(float* to, Vector values, Index count) {
  if (count == kLanes) return store(to, values);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1 << count) - 1, values);
#else
  for (Index lane = 0; lane < count; ++lane) to[lane] = values[lane];
#endif
}

// Swaps the blocks of this side across the diagonal, and then the smaller ones within them.
template <int kSide = kLanes / 2>
KERNELSERVE_INLINE void transpose_square(Vector (&square)[kLanes]) {
  constexpr Integers kUpper = kLaneNumbers + (kLaneNumbers & kSide) / kSide * int{kLanes - kSide};
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if (row & kSide) continue;
    const Vector a = square[row], b = square[row + kSide];
    square[row] = __builtin_shuffle(a, b, kUpper);
    square[row + kSide] = __builtin_shuffle(a, b, kUpper + kSide);
  }
  if constexpr (kSide > 1) transpose_square<kSide / 2>(square);
}

// Calls put(column, row, values) with each column of a matrix, a vector of rows at a time.
// Lanes past the last row are zero.
template <class Put>
KERNELSERVE_INLINE void for_each_column(Rows<const float> matrix, Index rows, Index columns,
                                        const Put& put) {
  for (Index row = 0; row < rows; row += kLanes) {
    for (Index column = 0; column < columns; column += kLanes) {
      const Index width = columns - column < kLanes ? columns - column : kLanes;
      const float* corner = matrix.data + row * matrix.stride + column;
      Vector square[kLanes];
#pragma GCC unroll 16
      for (Index i = 0; i < kLanes; ++i) {
        square[i] = row + i < rows ? load_first(corner + i * matrix.stride, width) : Vector{};
      }
      transpose_square(square);
#pragma GCC unroll 16
      for (Index i = 0; i < kLanes; ++i) {
        if (i < width) put(column + i, row, square[i]);
      }
    }
  }
}

}  // namespace
}  // namespace kernelserve
