#include "kernels/sequences.h"

#include <algorithm>

namespace kernelserve {

Sequences::Sequences(const LstmShape& shape, Index steps, const Index* lengths)
    : row_step_(shape.layout == SequenceLayout::time_major ? shape.sequences : 1),
      reverse_(shape.reverse) {
  const bool packed = shape.layout == SequenceLayout::packed;
  const auto x_has = [&] {
    return "x has " + std::to_string(steps) + (packed ? " rows" : " steps");
  };
  Index total = 0;
  for (Index number = 0; number < shape.sequences; ++number) {
    const Index length = lengths ? lengths[number] : steps;
    if (length < 0 || length > steps) {
      throw InvalidValue("lengths must lie in [0, " + std::to_string(steps) + "] since " + x_has() +
                         ", but element " + std::to_string(number) + " is " +
                         std::to_string(length));
    }
    const Index padded_row = shape.layout == SequenceLayout::time_major ? number : number * steps;
    ranked_.push_back({number, length, packed ? total : padded_row});
    total += length;
  }
  if (packed && total != steps) {
    throw InvalidValue("lengths add up to " + std::to_string(total) + ", but " + x_has());
  }
  std::stable_sort(ranked_.begin(), ranked_.end(),
                   [](const Sequence& a, const Sequence& b) { return a.length > b.length; });
}

Index Sequences::running(Index step) const {
  return std::partition_point(ranked_.begin(), ranked_.end(),
                              [&](const Sequence& each) { return each.length > step; }) -
         ranked_.begin();
}

}  // namespace kernelserve
