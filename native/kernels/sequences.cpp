#include "kernels/sequences.h"

#include <algorithm>
#include <cstring>

namespace kernelserve {

Sequences::Sequences(SequenceLayout layout, Index count, Index steps, bool reverse,
                     const Index* lengths)
    : steps_(steps),
      row_step_(layout == SequenceLayout::time_major ? count : 1),
      packed_(layout == SequenceLayout::packed),
      reverse_(reverse) {
  const auto x_has = [&] {
    return "x has " + std::to_string(steps) + (packed_ ? " rows" : " steps");
  };
  Index total = 0;
  for (Index number = 0; number < count; ++number) {
    const Index length = lengths ? lengths[number] : steps;
    if (length < 0 || length > steps) {
      throw InvalidValue("lengths must lie in [0, " + std::to_string(steps) + "] since " + x_has() +
                         ", but element " + std::to_string(number) + " is " +
                         std::to_string(length));
    }
    const Index padded_row = layout == SequenceLayout::time_major ? number : number * steps;
    ranked_.push_back({number, length, packed_ ? total : padded_row});
    total += length;
  }
  if (packed_ && total != steps) {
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

void Sequences::fill_padding(Target output, Index width, std::uint8_t byte) const {
  if (packed_ || !output.data) return;
  for (Index rank = 0; rank < count(); ++rank) {
    for (Index position = length(rank); position < steps_; ++position) {
      std::memset((output + row_at(rank, position) * width).data, byte,
                  width * item_size(output.dtype));
    }
  }
}

}  // namespace kernelserve
