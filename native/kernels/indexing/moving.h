// For kernels that move elements without looking at them.
#pragma once

#include "core/threads.h"

namespace kernelserve {

// Calls body with an unsigned integer that is as wide as the dtype.
template <class Body>
void with_bits(DType dtype, const Body& body) {
  switch (item_size(dtype)) {
    case 1:
      return body(std::uint8_t{});
    case 2:
      return body(std::uint16_t{});
    case 4:
      return body(std::uint32_t{});
    default:
      return body(std::uint64_t{});
  }
}

// Calls body(row, begin, end) on parts of rows that cover a matrix, so that workers share a few
// long rows as evenly as many short ones.
template <class Body>
void parallel_row_parts(Index rows, Index width, Index cost_each, const Body& body) {
  parallel_for(rows * width, cost_each, [&](Index begin, Index end, int) {
    for (Index row = begin / width; row * width < end; ++row) {
      body(row, std::max<Index>(begin - row * width, 0), std::min(end - row * width, width));
    }
  });
}

}  // namespace kernelserve
