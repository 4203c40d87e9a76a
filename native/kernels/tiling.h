// Cuts a product's output into tiles, and finishes each: bias, activation, residual and rounding.
#pragma once

#include <algorithm>

#include "kernels/broadcast.h"
#include "kernels/panels.h"

namespace kernelserve::product {

enum Input { kX, kY, kBias, kResidual, kXScale, kXZeroPoint, kYScale, kYZeroPoint };

// A last block with fewer rows joins the one before, instead of reading all of y for itself.
constexpr Index kFewestRows = 32;

struct Tile {
  Index batch, row, rows, column, columns;
};

class Tiling {
 public:
  Tiling(const ProductShape& shape, Function activation, DType residual, DType out)
      : shape_(shape),
        activation_(activation),
        residual_(residual),
        out_(out),
        x_batches_(broadcast_strides(shape.x.batch)),
        y_batches_(broadcast_strides(shape.y.batch)),
        row_blocks_(std::max<Index>(
            1, (shape.rows + Panels::kMostRows - kFewestRows) / Panels::kMostRows)) {
    for (std::size_t axis = 0; axis < shape.x.batch.size(); ++axis) {
      batch_.push_back(std::max(shape.x.batch[axis], shape.y.batch[axis]));
    }
  }

  const ProductShape& shape() const { return shape_; }
  Index batches() const { return element_count(batch_); }
  Index row_blocks() const { return row_blocks_; }
  Index last_rows() const { return shape_.rows - (row_blocks_ - 1) * Panels::kMostRows; }
  Index most_rows() const {
    return std::max(last_rows(), std::min(shape_.rows, Panels::kMostRows));
  }
  Index x_matrix(Index batch) const { return strided_offset(batch, batch_, x_batches_); }
  Index y_matrix(Index batch) const { return strided_offset(batch, batch_, y_batches_); }
  Strides x_strides() const { return strides(shape_.x, shape_.rows, shape_.depth); }
  Strides y_strides() const { return strides(shape_.y, shape_.depth, shape_.columns); }

  Tile tile(Index batch, Index row_block, Index column, Index width) const {
    return {batch, row_block * Panels::kMostRows,
            row_block + 1 == row_blocks_ ? last_rows() : Panels::kMostRows, column,
            std::min(width, shape_.columns - column)};
  }

  Target allocate(Arguments& arguments) const {
    return arguments.allocate(0, out_, batches() * shape_.rows * shape_.columns);
  }

  Index offset(const Tile& tile) const {
    return (tile.batch * shape_.rows + tile.row) * shape_.columns + tile.column;
  }

  bool has_epilogue(const Arguments& arguments) const {
    return arguments.has(kBias) || arguments.has(kResidual) || activation_ != Function::identity;
  }

  void finish(const Arguments& arguments, const Tile& tile, Rows<float> sums, Target out) const {
    const Loops& vector = loops();
    const Index at = offset(tile), stride = shape_.columns;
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
  static Strides strides(const Factor& factor, Index rows, Index columns) {
    return factor.transposed ? Strides{1, rows} : Strides{columns, 1};
  }

  ProductShape shape_;
  Function activation_;
  DType residual_, out_;
  Shape batch_, x_batches_, y_batches_;
  Index row_blocks_;
};

}  // namespace kernelserve::product
