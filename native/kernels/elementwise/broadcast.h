// Cuts a broadcast into blocks that fit the L1 cache, and reads each operand's part of a block.
//
// A block spans trailing dimensions, so an operand's part of it is always one contiguous range.
// That leaves three cases, whatever the pattern: the range is the block, it repeats to fill the
// block (as one value does), or it is spread over the block by a table of shuffles.
#pragma once

#include "kernels/kernels.h"

namespace kernelserve {

class Broadcast {
 public:
  static constexpr Index kBlock = 2048;
  static constexpr Index kScratch = kBlock + 16;  // shuffles read and write whole vectors

  enum class Case { same, repeated, spread };

  // `outer` numbers the index over the dimensions before the one that is cut into slices.
  struct Position {
    Index outer, first_slice, slices;
    Index offset, count;  // in the output
  };

  Broadcast(const std::vector<Shape>& operands, const Shape& shape);

  Index block_count() const { return element_count(outer_) * blocks_per_outer_; }
  Index block_size() const { return slices_per_block_ * slice_; }
  Position locate(Index block) const;

  // How many blocks from this one on are alike, with each operand a step() on from the one before.
  Index blocks_in_line(const Position& position) const {
    return blocks_per_outer_ > 1 || outer_.empty() ? 1
                                                   : outer_.back() - position.outer % outer_.back();
  }
  Index step(int operand) const {
    return outer_.empty() ? 0 : operands_[operand].outer_strides.back();
  }

  Case case_of(int operand) const { return operands_[operand].kind; }
  Index period_of(int operand) const { return operands_[operand].slice_span; }  // if `repeated`
  Index offset_of(int operand, const Position& position) const;
  // Writes the block's worth of a `spread` operand that starts at `source`.
  template <class T>
  void spread(int operand, const Position& position, Source source, T* scratch, T* out) const;

  Index held_bytes() const;

 private:
  struct Reading {
    Case kind;
    Shape outer_strides;
    Index slice_stride, slice_span;
    std::vector<Shuffle> shuffles;
  };

  Shape outer_;
  Index slices_, slice_, slices_per_block_, blocks_per_outer_;
  std::vector<Reading> operands_;
};

// An operand's strides within a broadcast: 0 along dimensions of size 1.
Shape broadcast_strides(const Shape& operand);

// The offset of the element that comes `index`th when `shape` is walked in row-major order.
inline Index strided_offset(Index index, const Shape& shape, const Shape& strides) {
  Index offset = 0;
  for (auto axis = shape.size(); axis > 1; index /= shape[axis]) {
    --axis;
    offset += index % shape[axis] * strides[axis];
  }
  return shape.empty() ? 0 : offset + index * strides[0];
}

// Drops dimensions of size 1 and joins neighbours that all the strides walk as one. At least one
// dimension is left.
void merge_dimensions(Shape& shape, std::vector<Shape>& strides);

}  // namespace kernelserve
