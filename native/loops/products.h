// Products of a few rows, whose sums stay in registers. Part of loops.cpp.
#pragma once

#include "loops/rows.h"

namespace kernelserve {
namespace {

// A block's sums, one row of y and one element of x fill the 32 or 16 vector registers.
constexpr Index kBlockVectors = kLanes == 16 ? 4 : 3;
constexpr Index kBlockRows = kLanes == 16 ? 6 : 4;

// A lone row has two sums, for even and odd k, or each addition would wait for the one before.
template <Index kRows, Index kVectors>
void multiply_block(const float* x, Rows<const float> y, Index depth, Rows<float> out) {
  constexpr Index kChains = kRows == 1 ? 2 : 1;
  Vector sums[kChains][kRows][kVectors] = {};
  const auto add = [&](Index chain, Index k) {
    Vector weights[kVectors];
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; ++v) {
      weights[v] = load(y.data + k * y.stride + v * kLanes);
    }
#pragma GCC unroll 6
    for (Index row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v) sums[chain][row][v] += x[row * depth + k] * weights[v];
    }
  };
  Index k = 0;
  for (; k + kChains <= depth; k += kChains) {
    add(0, k);
    if constexpr (kChains == 2) add(1, k + 1);
  }
  if (kChains == 2 && k < depth) add(0, k);
#pragma GCC unroll 6
  for (Index row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; ++v) {
      const Vector sum =
          kChains == 2 ? sums[0][row][v] + sums[kChains - 1][row][v] : sums[0][row][v];
      __builtin_memcpy(out.data + row * out.stride + v * kLanes, &sum, sizeof sum);
    }
  }
}

// Takes as many whole vectors of columns as there are, and returns the first column left over.
template <Index kRows, Index kVectors = kRows == 1 ? 4 : kBlockVectors>
Index multiply_vectors(const float* x, Rows<const float> y, Index depth, Index at, Index columns,
                       Rows<float> out) {
  for (; at + kVectors * kLanes <= columns; at += kVectors * kLanes) {
    multiply_block<kRows, kVectors>(x, {y.data + at, y.stride}, depth, {out.data + at, out.stride});
  }
  if constexpr (kVectors > 1)
    at = multiply_vectors<kRows, kVectors - 1>(x, y, depth, at, columns, out);
  return at;
}

template <Index kRows = kBlockRows>
void multiply_rows(const float* x, Index rows, Rows<const float> y, Index depth, Index columns,
                   Rows<float> out) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_rows<kRows - 1>(x, rows, y, depth, columns, out);
  }
  for (Index at = multiply_vectors<kRows>(x, y, depth, 0, columns, out); at < columns; ++at) {
    for (Index row = 0; row < kRows; ++row) {
      out.data[row * out.stride + at] =
          sum_of(depth, [=](Index k) { return x[row * depth + k] * y.data[k * y.stride + at]; });
    }
  }
}

// Blocks are even, since a last one of a row or two would wait for its weights.
void row_product(const float* x, Index rows, Rows<const float> y, Index depth, Index columns,
                 Rows<float> out) {
  for (Index blocks = ceil_div(rows, kBlockRows); blocks > 0; --blocks) {
    const Index size = ceil_div(rows, blocks);
    multiply_rows(x, size, y, depth, columns, out);
    x += size * depth;
    out.data += size * out.stride;
    rows -= size;
  }
}

}  // namespace
}  // namespace kernelserve
