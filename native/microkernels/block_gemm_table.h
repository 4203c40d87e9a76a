// The microkernels of GEMMs whose weights are quantised in blocks along K.
#pragma once

#include "microkernels/microkernels.h"

namespace kernelserve {

// A weight is (code - zero point) * scale, where each block of a column has its own two.
//
// A pack is strips of columns, each with all its blocks in turn. A block has the columns' float32
// scales, their zero points if they have any, and then their codes, 8 of K at a time. In 8 bits
// that is two runs of 4 bytes for each column. In 4 bits it is one, with the later 4 in the high
// nibbles.
struct BlockLayout {
  static constexpr Index kStep = 8;

  Index bits;              // 4 or 8. Codes of 7 bits are stored in 8.
  Index size, blocks;      // of K in a block, which is a multiple of 16, and in all
  Index zero_point_bytes;  // 1 for uint8, 4 for float32, or 0 if they are all middle()
  Index strip;             // columns

  KERNELSERVE_INLINE int middle() const { return 1 << (bits - 1); }
  KERNELSERVE_INLINE Index codes_offset() const { return strip * (4 + zero_point_bytes); }
  KERNELSERVE_INLINE Index step_bytes() const { return strip * (bits == 4 ? 4 : 8); }
  KERNELSERVE_INLINE Index block_bytes() const {
    return codes_offset() + size / kStep * step_bytes();
  }
  KERNELSERVE_INLINE Index strip_bytes() const { return blocks * block_bytes(); }
};

// A row that is quantised in the same blocks is its int8s, and then one of these for each block.
struct RowBlock {
  float scale;
  std::int32_t offset;  // the sum of its int8s, times -middle()
};

// tile[rows, strip] = x * one strip.
using BlockGemm = void (*)(const BlockLayout& layout, Rows<const char> x, Index rows,
                           const char* strip, Rows<float> tile);

struct BlockMicrokernels {
  Index strip;
  // `x` has whole blocks. A block's scale is NaN unless all of it is finite.
  void (*quantize_row)(const BlockLayout& layout, const float* x, char* out);
  // The first takes float32 rows of whole blocks, and the others quantised ones. All their sums are
  // exact. The last is null without AVX-512, and the caller checks that the CPU has VNNI.
  BlockGemm floats, bytes, vnni;
};

}  // namespace kernelserve
