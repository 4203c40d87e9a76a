// Cuts a GEMM's output into tiles, and finishes each: bias, activation, residual and rounding.
#pragma once

#include <algorithm>

#include "core/threads.h"
#include "kernels/elementwise/broadcast.h"
#include "kernels/gemm/panels.h"

namespace kernelserve::matmul {

enum Input { kX, kY, kBias, kResidual, kXScale, kXZeroPoint, kYScale, kYZeroPoint };

// A last block with fewer rows joins the one before, instead of reading all of y for itself.
constexpr Index kFewestRows = 32;

struct Tile {
  Index batch, row, rows, column, columns;

  Tile piece(Index number, Index pieces) const {
    const Index first = rows * number / pieces;
    return {batch, row + first, rows * (number + 1) / pieces - first, column, columns};
  }
};

// Calls body(tile, piece, pieces, worker) for each of `count` tiles. If they are few and do not go
// evenly among the workers, each worker takes one piece of the rows of each one that is left over.
// `rows` are the fewest that a tile has, or 0 if none may be cut.
template <class Body>
void share_tiles(Index count, Index rows, Index cost_each, const Body& body) {
  constexpr Index kFewestInPiece = 16, kFewTilesEach = 16;
  const Index workers = available_workers();
  const bool cuts = rows >= kFewestInPiece * workers && count < kFewTilesEach * workers &&
                    cost_each > kLeastSharedCost;
  const Index whole = count / workers, each = whole + count % workers;
  parallel_for(cuts ? each * workers : count, cost_each, [&](Index task, Index end, int worker) {
    for (; task < end; ++task) {
      const Index share = task / each, place = task % each;
      if (cuts && place >= whole) {
        body(whole * (workers - 1) + place, share, workers, worker);
      } else {
        body(cuts ? share * whole + place : task, 0, 1, worker);
      }
    }
  });
}

class Tiling {
 public:
  Tiling(const MatmulShape& shape, Function activation, DType residual, DType out)
      : shape_(shape),
        activation_(activation),
        residual_(residual),
        out_(out),
        x_batches_(broadcast_strides(shape.x.batch)),
        y_batches_(broadcast_strides(shape.y.batch)),
        row_blocks_(
            std::max<Index>(1, (shape.m + Panels::kMostRows - kFewestRows) / Panels::kMostRows)) {
    for (std::size_t axis = 0; axis < shape.x.batch.size(); ++axis) {
      batch_.push_back(std::max(shape.x.batch[axis], shape.y.batch[axis]));
    }
  }

  const MatmulShape& shape() const { return shape_; }
  Index batches() const { return element_count(batch_); }
  Index row_blocks() const { return row_blocks_; }
  Index last_rows() const { return shape_.m - (row_blocks_ - 1) * Panels::kMostRows; }
  Index most_rows() const { return std::max(last_rows(), std::min(shape_.m, Panels::kMostRows)); }
  Index x_matrix(Index batch) const { return strided_offset(batch, batch_, x_batches_); }
  Index y_matrix(Index batch) const { return strided_offset(batch, batch_, y_batches_); }
  Strides x_strides() const { return strides(shape_.x, shape_.m, shape_.k); }
  Strides y_strides() const { return strides(shape_.y, shape_.k, shape_.n); }

  Tile tile(Index batch, Index row_block, Index column, Index width) const {
    return {batch, row_block * Panels::kMostRows,
            row_block + 1 == row_blocks_ ? last_rows() : Panels::kMostRows, column,
            std::min(width, shape_.n - column)};
  }

  Target allocate(Arguments& arguments) const {
    return arguments.allocate(0, out_, batches() * shape_.m * shape_.n);
  }

  Index offset(const Tile& tile) const {
    return (tile.batch * shape_.m + tile.row) * shape_.n + tile.column;
  }

  bool has_epilogue(const Arguments& arguments) const {
    return arguments.has(kBias) || arguments.has(kResidual) || activation_ != Function::identity;
  }

  void finish(const Arguments& arguments, const Tile& tile, Rows<float> sums, Target out) const {
    const Microkernels& vector = microkernels();
    const Index at = offset(tile), stride = shape_.n;
    const float* bias = arguments.has(kBias) ? arguments[kBias].as<float>() + tile.column : nullptr;
    const auto add = [&](Rows<const float> residual, Rows<float> to) {
      vector.finish_tile({sums.data, sums.stride}, bias, residual, to, tile.rows, tile.columns);
      bias = nullptr;
    };

    if (activation_ != Function::identity) {
      if (bias) add({}, sums);
      vector.unary(activation_, sums.data, sums.data, tile.rows * sums.stride);
    }
    const bool has_residual = arguments.has(kResidual);
    if (out_ == DType::float32 && (!has_residual || residual_ == DType::float32)) {
      add({has_residual ? arguments[kResidual].as<float>() + at : nullptr, stride},
          {static_cast<float*>(out.data) + at, stride});
      return;
    }
    if (bias) add({}, sums);
    // A tile as wide as the output is one long row.
    const bool is_dense = stride == sums.stride && stride == tile.columns;
    const Index run = is_dense ? tile.rows * stride : tile.columns;
    for (Index row = 0; row < (is_dense ? 1 : tile.rows); ++row) {
      const Source values = floats(sums.data + row * sums.stride);
      const Index row_at = at + row * stride;
      if (has_residual) {
        vector.axpy(1, arguments[kResidual].source(residual_) + row_at, values, out + row_at, run);
      } else {
        vector.convert(values, out + row_at, run);
      }
    }
  }

 private:
  static Strides strides(const MatmulOperand& factor, Index rows, Index columns) {
    return factor.transposed ? Strides{1, rows} : Strides{columns, 1};
  }

  MatmulShape shape_;
  Function activation_;
  DType residual_, out_;
  Shape batch_, x_batches_, y_batches_;
  Index row_blocks_;
};

}  // namespace kernelserve::matmul
