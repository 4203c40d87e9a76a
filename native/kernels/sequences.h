// The order in which a recurrent layer visits a ragged batch.
//
// Sequences are ranked longest first, so those still running at any step are the first few ranks,
// and the work follows the steps that are present.
#pragma once

#include "kernels/kernels.h"

namespace kernelserve {

class Sequences {
 public:
  // `steps` is x's rows if it is packed, and its padded length if not. Checks `lengths`.
  Sequences(SequenceLayout layout, Index count, Index steps, bool reverse, const Index* lengths);

  Index count() const { return static_cast<Index>(ranked_.size()); }
  // Of x and of the outputs, with any padding.
  Index rows() const { return packed_ ? steps_ : steps_ * count(); }
  Index longest() const { return ranked_.empty() ? 0 : ranked_[0].length; }
  Index length(Index rank) const { return ranked_[rank].length; }
  // The sequence's place in the batch.
  Index number(Index rank) const { return ranked_[rank].number; }
  // How many sequences have more than `step` steps.
  Index running(Index step) const;

  // The row of x, and of the outputs, at a position in a sequence. It may lie in the padding.
  Index row_at(Index rank, Index position) const {
    return ranked_[rank].first_row + position * row_step_;
  }
  Index row_of_step(Index rank, Index step) const {
    return row_at(rank, reverse_ ? length(rank) - 1 - step : step);
  }
  // Sets every byte in the padding of an output, unless its data is null.
  void fill_padding(Target output, Index width, std::uint8_t byte) const;

 private:
  struct Sequence {
    Index number, length, first_row;
  };

  std::vector<Sequence> ranked_;
  Index steps_, row_step_;
  bool packed_, reverse_;
};

}  // namespace kernelserve
