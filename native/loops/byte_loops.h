// The loops of products that round float operands to 8 or 16 bits themselves.
#pragma once

#include "loops/loops.h"

namespace kernelserve {

// A row's real values are (byte - zero_point) * scale.
struct RowScale {
  float scale;
  std::int32_t zero_point;
};

// Of each column of int8 weights.
struct ColumnScales {
  const float* scales;
  const std::int32_t* sums;
};

// How a DotProduct wants its weights: in strips of columns, each [depth / 4, kStrip, 4] in bytes.
//
// `paired` takes 8 of the depth at a time, and adds the products of elements 0, 1, 4 and 5 in 16
// bits, as it does those of 2, 3, 6 and 7. So the positive weights of such a group must come to at
// most kGroupLimit, and likewise the negative ones.
struct ByteLayout {
  static constexpr Index kStrip = 16, kDepthStep = 8;
  static constexpr int kGroupLimit = INT16_MAX / UINT8_MAX;

  KERNELSERVE_INLINE static Index place(Index k, Index column, Index depth) {
    return (column / kStrip * depth + k / 4 * 4) * kStrip + column % kStrip * 4 + k % 4;
  }
};

// tile[rows, columns] = x * y. The depth is in bytes. It and the columns are whole steps and
// strips.
using DotProduct = void (*)(Rows<const char> x, Index rows, const char* y, Index depth,
                            Index columns, float* tile);

struct ByteLoops {
  // Spreads the row's range, with zero, over a uint8. The scale is NaN unless all of it is finite.
  RowScale (*quantize_row)(const float* x, Index count, std::uint8_t* out);
  // Each is null where these loops' instruction set lacks it. The caller checks that the CPU has
  // the last two. The first two multiply uint8 by int8, and leave the bits of int32s.
  DotProduct paired, vnni, bfloat16;
  // Turns a dense tile of int32s into real values. Each of `row_scales` starts with a RowScale.
  void (*rescale)(Rows<const std::uint8_t> row_scales, ColumnScales of_columns, float* tile,
                  Index rows, Index columns);
};

}  // namespace kernelserve
