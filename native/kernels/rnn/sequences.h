// The order in which a recurrent layer visits the ragged batches of one or more calls.
//
// Sequences are ranked longest first, so those still running at any step are the first few ranks,
// and the work follows the steps that are present.
#pragma once

#include "kernels/rnn/recurrent.h"

namespace kernelserve {

struct Sequence {
  // A sequence's rows in its call's x and outputs.
  Index row(Index step) const { return first_row + step * row_step; }

  Index call, number;  // whose batch it is in, and where
  Index length, first_row, row_step;
};

// How one call lays out its sequences.
class Batch {
 public:
  Batch(const RecurrentShape& shape, const Arguments& arguments);

  // What is wrong with the lengths, if anything. After a mistake, no other method may be called.
  std::optional<std::string> mistake() const;
  static Batch checked(const RecurrentShape& shape, const Arguments& arguments);

  // The rows of x and of the outputs, with any padding.
  Index rows() const { return is_packed() ? steps_ : steps_ * shape_.sequences; }
  void list(Index call, std::vector<Sequence>& sequences) const;
  // Sets every byte in the padding of an output, unless its data is null.
  void fill_padding(Target output, Index width, std::uint8_t byte) const;

 private:
  bool is_packed() const { return shape_.layout == SequenceLayout::packed; }
  Index length(Index number) const { return lengths_ ? lengths_[number] : steps_; }
  Index padded_row(Index number, Index position) const {
    return shape_.layout == SequenceLayout::time_major ? position * shape_.sequences + number
                                                       : number * steps_ + position;
  }

  const RecurrentShape& shape_;
  const Index* lengths_;
  Index steps_;  // x's rows if it is packed, and its padded length if not
};

class Sequences {
 public:
  explicit Sequences(const std::vector<const Batch*>& batches);

  const Sequence& operator[](Index rank) const { return ranked_[rank]; }
  Index count() const { return static_cast<Index>(ranked_.size()); }
  Index longest() const { return ranked_.empty() ? 0 : ranked_[0].length; }
  // How many sequences have more than `step` steps.
  Index running(Index step) const;

 private:
  std::vector<Sequence> ranked_;
};

}  // namespace kernelserve
