// Strided copies: what transpose, slice, concat and their gradients come down to.
#include <cstdlib>
#include <cstring>

#include "core/threads.h"
#include "kernels/elementwise/broadcast.h"
#include "kernels/function_kernel.h"
#include "kernels/gemm/matrix.h"

namespace kernelserve {
namespace {

constexpr Index kPieceElements = 8192;

// A placement as a stack of matrices, each cut into pieces for the workers.
class Mover {
 public:
  explicit Mover(const Placement& placement)
      : from_offset_(placement.from_offset), to_offset_(placement.to_offset) {
    outer_ = placement.shape;
    std::vector<Shape> strides{placement.from_strides, placement.to_strides};
    merge_dimensions(outer_, strides);
    from_strides_ = strides[0];
    to_strides_ = strides[1];

    take_axis(outer_.size() - 1, columns_, from_.column, to_.column);
    // The rows run along whichever other dimension is densest in the source.
    const auto densest =
        std::min_element(from_strides_.begin(), from_strides_.end(),
                         [](Index a, Index b) { return std::abs(a) < std::abs(b); });
    if (!outer_.empty()) take_axis(densest - from_strides_.begin(), rows_, from_.row, to_.row);

    const Index least_rows = from_.column == 1 ? 1 : std::min<Index>(rows_, 64);
    piece_columns_ = std::min(columns_, kPieceElements / least_rows);
    piece_rows_ = std::min(rows_, kPieceElements / piece_columns_);
  }

  void move(Source from, Target to) const {
    const Index across = ceil_div(columns_, piece_columns_), down = ceil_div(rows_, piece_rows_);
    const Index matrices = element_count(outer_);
    parallel_for(matrices * down * across, piece_rows_ * piece_columns_ * kCostPerElement,
                 [&](Index begin, Index end, int) {
                   for (Index piece = begin; piece < end; ++piece) {
                     move_piece(from, to, piece / across / down,
                                piece / across % down * piece_rows_,
                                piece % across * piece_columns_);
                   }
                 });
  }

 private:
  void take_axis(std::size_t axis, Index& size, Index& from_stride, Index& to_stride) {
    size = outer_[axis];
    from_stride = from_strides_[axis];
    to_stride = to_strides_[axis];
    for (Shape* each : {&outer_, &from_strides_, &to_strides_}) each->erase(each->begin() + axis);
  }

  void move_piece(Source from, Target to, Index matrix, Index row, Index column) const {
    const Index from_at = from_offset_ + strided_offset(matrix, outer_, from_strides_) +
                          row * from_.row + column * from_.column;
    const Index to_at = to_offset_ + strided_offset(matrix, outer_, to_strides_) + row * to_.row +
                        column * to_.column;
    copy_matrix(from + from_at, from_, (to + to_at).data, to_, std::min(piece_rows_, rows_ - row),
                std::min(piece_columns_, columns_ - column));
  }

  Index from_offset_, to_offset_;
  Shape outer_, from_strides_, to_strides_;
  Index rows_ = 1, columns_ = 1, piece_rows_, piece_columns_;
  Strides from_{0, 0}, to_{0, 0};
};

}  // namespace

KernelPtr make_copy(const std::vector<Placement>& placements, DType dtype, Index count) {
  const std::vector<Mover> movers(placements.begin(), placements.end());
  Index covered = 0;
  for (const Placement& placement : placements) covered += element_count(placement.shape);

  return function_kernel("kernelserve:copy", [=](Arguments& arguments) {
    const Target out = arguments.allocate(0, dtype, count);
    if (covered < count) {
      parallel_spans(count, [&](Index at, Index size) {
        std::memset((out + at).data, 0, size * item_size(dtype));
      });
    }
    int input = 0;
    for (const Mover& mover : movers) mover.move(arguments[input++].source(dtype), out);
  });
}

}  // namespace kernelserve
