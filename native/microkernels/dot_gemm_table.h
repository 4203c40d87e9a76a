// The microkernels of GEMMs on dot-product instructions: 8-bit integers, dynamic quantisation to
// int8, and bfloat16.
#pragma once

#include "microkernels/microkernels.h"

namespace kernelserve {

// A row's real values are (byte - zero_point) * scale.
struct RowScale {
  float scale;
  std::int32_t zero_point;
};

// The scale and the sum of each column of int8 weights.
struct ColumnScales {
  const float* scales;
  const std::int32_t* sums;
};

// How a DotGemm wants its weights: in strips of columns, each [K / 4, kStrip, 4] in bytes.
//
// `paired` takes 8 of K at a time, and adds the products of elements 0, 1, 4 and 5 in 16
// bits, as it does those of 2, 3, 6 and 7. So the positive weights of such a group must come to at
// most kGroupLimit, and likewise the negative ones. `unpaired` asks the same of neighbours alone:
// elements 0 and 1, and 2 and 3.
//
// `widened` takes any weights. Its rows are uint16, and its strips are [K / 2, kStrip, 2].
struct ByteLayout {
  static constexpr Index kStrip = 16, kKStep = 8;
  static constexpr int kGroupLimit = INT16_MAX / UINT8_MAX;

  KERNELSERVE_INLINE static Index place(Index p, Index column, Index k) {
    return (column / kStrip * k + p / 4 * 4) * kStrip + column % kStrip * 4 + p % 4;
  }
};

// tile[rows, columns] = x * y. K is in bytes of a column of y. It and the columns are whole steps
// and strips.
using DotGemm = void (*)(Rows<const char> x, Index rows, const char* y, Index k, Index columns,
                         float* tile);

struct DotMicrokernels {
  // Spreads the row's range, with zero, over a uint8. The scale is NaN unless all of it is finite.
  RowScale (*quantize_row)(const float* x, Index count, std::uint8_t* out);
  // All but the first are null where these microkernels' instruction set lacks them. The caller
  // checks that the CPU has the last two. All but the last multiply unsigned rows by int8, and
  // leave the bits of int32s.
  DotGemm widened, unpaired, paired, vnni, bfloat16;
  // Turns a dense tile of int32s into real values. Each of `row_scales` starts with a RowScale.
  void (*rescale)(Rows<const std::uint8_t> row_scales, ColumnScales of_columns, float* tile,
                  Index rows, Index columns);
};

}  // namespace kernelserve
