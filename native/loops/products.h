// Products whose sums stay in registers, a few rows at a time. Part of loops.cpp.
#pragma once

#include "loops/rows.h"

namespace kernelserve {
namespace {

// A block's sums, one row of y and one element of x fill the 32 or 16 vector registers.
constexpr Index kBlockVectors = kLanes == 16 ? 4 : 3;
constexpr Index kBlockRows = kLanes == 16 ? 6 : 4;

// So many rows of y stay in the L1 cache while all the rows of x pass them.
constexpr Index kBlockDepth = 128;

// Some rows of x, by some of the depth.
struct Pass {
  Rows<const float> x, y;
  Index depth;
  bool adds;  // to what an earlier pass left in `out`
  Rows<float> out;
  // For each k, it asks for one more cache line of what the next pass reads. Weights come from
  // far, and the processor would only start on them once they were needed.
  std::uintptr_t ahead;
  Index ahead_step;
};

// A lone row has two sums, for even and odd k, or each addition would wait for the one before.
template <Index kRows, Index kVectors>
[[gnu::noinline]] void multiply_block(const Pass& pass, Index column) {
  constexpr Index kChains = kRows == 1 ? 2 : 1;
  const float *x = pass.x.data, *y = pass.y.data + column;
  float* out = pass.out.data + column;
  const Index x_stride = pass.x.stride, y_stride = pass.y.stride, out_stride = pass.out.stride;
  const Index depth = pass.depth, ahead_step = pass.ahead_step;
  std::uintptr_t ahead = pass.ahead;
  Vector sums[kChains][kRows][kVectors];
#pragma GCC unroll 6
  for (Index row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; ++v) {
      sums[kChains - 1][row][v] = Vector{};
      sums[0][row][v] = pass.adds ? load(out + row * out_stride + v * kLanes) : Vector{};
    }
  }
  const auto add = [&](Index chain, Index k) {
    Vector weights[kVectors];
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; ++v) weights[v] = load(y + k * y_stride + v * kLanes);
    if constexpr (kRows > 1) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      ahead += ahead_step;
    }
#pragma GCC unroll 6
    for (Index row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v)
        sums[chain][row][v] += x[row * x_stride + k] * weights[v];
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
      __builtin_memcpy(out + row * out_stride + v * kLanes, &sum, sizeof sum);
    }
  }
}

// Takes as many whole vectors of columns as there are, and returns the first column left over.
template <Index kRows, Index kVectors = kRows == 1 ? 4 : kBlockVectors>
Index multiply_vectors(const Pass& pass, Index at, Index columns) {
  for (; at + kVectors * kLanes <= columns; at += kVectors * kLanes) {
    multiply_block<kRows, kVectors>(pass, at);
  }
  if constexpr (kVectors > 1) at = multiply_vectors<kRows, kVectors - 1>(pass, at, columns);
  return at;
}

template <Index kRows = kBlockRows>
void multiply_rows(const Pass& pass, Index rows, Index columns) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_rows<kRows - 1>(pass, rows, columns);
  }
  for (Index at = multiply_vectors<kRows>(pass, 0, columns); at < columns; ++at) {
    for (Index row = 0; row < kRows; ++row) {
      float& out = pass.out.data[row * pass.out.stride + at];
      out = (pass.adds ? out : 0) + sum_of(pass.depth, [=, x = pass.x, y = pass.y](Index k) {
              return x.data[row * x.stride + k] * y.data[k * y.stride + at];
            });
    }
  }
}

// Blocks are even, since a last one of a row or two would wait for its weights.
void row_product(Rows<const float> x, Index rows, Rows<const float> y, Index depth, Index columns,
                 Rows<float> out) {
  constexpr Index kLine = 64;
  const Index blocks = ceil_div(rows, kBlockRows), row_bytes = y.stride * sizeof(float);
  const Index least_rows = rows / blocks, larger_blocks = rows % blocks;
  const Index step = ceil_div(row_bytes, blocks) < kLine ? ceil_div(row_bytes, blocks) : kLine;
  const Index passes = blocks == 1 ? 1 : ceil_div(depth, kBlockDepth);
  const Index most = ceil_div(depth, passes);
  for (Index k = 0; k < depth; k += most) {
    const Index size = depth - k < most ? depth - k : most;
    const float* weights = y.data + k * y.stride;
    Pass pass{{x.data + k, x.stride},
              {weights, y.stride},
              size,
              k > 0,
              out,
              reinterpret_cast<std::uintptr_t>(weights) + size * row_bytes,
              step};
    for (Index block = 0; block < blocks; ++block) {
      const Index height = least_rows + (block < larger_blocks);
      multiply_rows(pass, height, columns);
      pass.x.data += height * x.stride;
      pass.out.data += height * out.stride;
      pass.ahead += size * step;
    }
  }
}

}  // namespace
}  // namespace kernelserve
