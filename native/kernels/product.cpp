// Batched matrix products.
#include <utility>

#include "core/threads.h"
#include "kernels/tiling.h"

namespace kernelserve {
namespace {

using namespace product;

// Below this many elements y stays in the L2 cache, and packing it for one use gains nothing.
constexpr Index kSmallMatrix = 32 * 1024;
// So few rows do not repay packing a y of any size.
constexpr Index kFewRows = 2;

// So few multiplications take less time than a call to oneDNN does, which is about kCallCost.
constexpr Index kTinyProduct = 256;
constexpr Index kCallCost = 20'000;

void multiply_tiny(const float* x, Strides x_strides, const float* y, Strides y_strides,
                   Index depth, const Tile& tile, Rows<float> out) {
  for (Index row = 0; row < tile.rows; ++row) {
    for (Index column = 0; column < tile.columns; ++column) {
      float sum = 0;
      for (Index k = 0; k < depth; ++k) {
        sum += x[row * x_strides.row + k * x_strides.column] *
               y[k * y_strides.row + column * y_strides.column];
      }
      out.data[row * out.stride + column] = sum;
    }
  }
}

// oneDNN's sgemm reads float32 operands where they lie, and generates no code for a new shape.
const char* multiply_unpacked(const Tiling& tiling, Arguments& arguments) {
  constexpr Index kWidth = 256;
  const ProductShape& shape = tiling.shape();
  const Target out = tiling.allocate(arguments);
  const Strides x_strides = tiling.x_strides(), y_strides = tiling.y_strides();
  const Index strips = ceil_div(shape.columns, kWidth), width = std::min(kWidth, shape.columns);
  const Scratch tiles(tiling.most_rows() * width * sizeof(float));
  const bool is_final = !tiling.has_epilogue(arguments) && out.dtype == DType::float32;
  const bool is_tiny =
      tiling.batches() > 16 && shape.rows * shape.depth * shape.columns <= kTinyProduct;

  const auto multiply = [&](const Tile& tile, int worker) {
    const float* x = arguments[kX].as<float>() + tile.row * x_strides.row +
                     tiling.x_matrix(tile.batch) * shape.rows * shape.depth;
    const float* y = arguments[kY].as<float>() + tile.column * y_strides.column +
                     tiling.y_matrix(tile.batch) * shape.depth * shape.columns;
    const Rows<float> sums =
        is_final ? Rows<float>{static_cast<float*>(out.data) + tiling.offset(tile), shape.columns}
                 : Rows<float>{tiles.of<float>(worker), tile.columns};
    if (is_tiny) {
      multiply_tiny(x, x_strides, y, y_strides, shape.depth, tile, sums);
    } else {
      dnnl::error::wrap_c_api(
          dnnl_sgemm(shape.x.transposed ? 'T' : 'N', shape.y.transposed ? 'T' : 'N', tile.rows,
                     tile.columns, shape.depth, 1, x, shape.x.transposed ? shape.rows : shape.depth,
                     y, shape.y.transposed ? shape.depth : shape.columns, 0, sums.data,
                     sums.stride),
          "oneDNN could not run sgemm");
    }
    if (!is_final) tiling.finish(arguments, tile, sums, out);
  };
  const Index per_batch = tiling.row_blocks() * strips;
  parallel_for(tiling.batches() * per_batch,
               2 * (tiling.most_rows() + 4) * shape.depth * width + kCallCost,
               [&](Index begin, Index end, int worker) {
                 for (Index task = begin; task < end; ++task) {
                   multiply(tiling.tile(task / per_batch, task % per_batch / strips,
                                        task % strips * kWidth, kWidth),
                            worker);
                 }
               });
  return is_tiny ? "kernelserve:tiny_products" : kGemmName;
}

class Product final : public Kernel {
 public:
  Product(const ProductShape& shape, Function activation, DType residual, DType out)
      : tiling_(shape, activation, residual, out) {
    const bool is_small = shape.depth * shape.columns <= kSmallMatrix;
    const Index y_matrices = element_count(shape.y.batch);
    packs_only_residents_ = shape.x.dtype == DType::float32 && shape.y.dtype == DType::float32 &&
                            (is_small || shape.rows <= kFewRows);
    if (packs_only_residents_ && (!shape.y_may_be_resident || y_matrices > 1)) return;

    panels_.emplace(shape.x.dtype, PanelSource{shape.y.dtype, tiling_.y_strides(), y_matrices},
                    shape.depth, shape.columns);
    panels_->support(tiling_.last_rows());
    if (tiling_.row_blocks() > 1) panels_->support(Panels::kMostRows);
    name_ = panels_->name(shape.rows);
    stages_x_ = shape.x.transposed || !panels_->takes_as_is(shape.x.dtype);
  }

  void prepare(const Arguments& arguments) const override {
    if (panels_) panels_->resident_pack(arguments[kY]);
  }

  bool reads_only_pack(int input) const override { return input == kY && panels_; }

  const char* run(Arguments& arguments) const override {
    const auto pack = panels_ ? panels_->resident_pack(arguments[kY]) : nullptr;
    if (!pack && packs_only_residents_) return multiply_unpacked(tiling_, arguments);
    multiply_packed(arguments, pack.get());
    return name_.c_str();
  }

  Index scratch_bytes() const override {
    if (!panels_) return 0;
    const Index workers = std::min<Index>(thread_count(), task_count());
    return (stages_x_ ? x_rows() * panels_->row_bytes() : 0) +
           workers * (panels_->panel_bytes() + panels_->pack_scratch_bytes());
  }
  Index held_bytes() const override { return panels_ ? panels_->held_bytes() : 0; }

 private:
  Index x_rows() const { return element_count(tiling_.shape().x.batch) * tiling_.shape().rows; }
  Index task_count() const { return tiling_.batches() * tiling_.row_blocks() * panels_->count(); }

  void stage_x(Source x, char* to, std::int32_t* sums) const {
    const ProductShape& shape = tiling_.shape();
    const Index block = round_up(ceil_div(4096, shape.depth), 16);
    const Strides strides = tiling_.x_strides();
    const Index blocks = ceil_div(shape.rows, block);
    parallel_for(element_count(shape.x.batch) * blocks,
                 2 * std::min(block, shape.rows) * shape.depth * kCostPerElement,
                 [&](Index begin, Index end, int) {
                   for (Index task = begin; task < end; ++task) {
                     const Index first = task / blocks * shape.rows, row = task % blocks * block;
                     panels_->stage(x + (first * shape.depth + row * strides.row), strides,
                                    std::min(block, shape.rows - row),
                                    to + (first + row) * panels_->row_bytes(),
                                    sums ? sums + first + row : nullptr);
                   }
                 });
  }

  // With no pack, each worker packs a panel as it comes to it, and then goes down all the rows.
  void multiply_packed(Arguments& arguments, const Block* pack) const {
    const ProductShape& shape = tiling_.shape();
    const Panels& panels = *panels_;
    const Target out = tiling_.allocate(arguments);
    const Quantization quantization =
        panels.quantization(arguments.scalar_or(kXScale, 1), arguments.scalar_or(kXZeroPoint, 0),
                            arguments.has(kYScale) ? &arguments[kYScale] : nullptr,
                            arguments.has(kYZeroPoint) ? &arguments[kYZeroPoint] : nullptr);

    std::vector<std::int32_t> sums(quantization.y_zero_points.empty() ? 0 : x_rows());
    const Block staged(stages_x_ ? x_rows() * panels.row_bytes() : 0);
    if (stages_x_) stage_x(arguments[kX].source(shape.x.dtype), staged.data(), sums.data());
    const char* x = stages_x_ ? staged.data() : arguments[kX].data;

    const Scratch tiles(tiling_.most_rows() * panels.width() * sizeof(float));
    const Scratch scratchpads(panels.scratchpad_bytes());
    const Scratch own_panels(pack ? 0 : panels.panel_bytes() + panels.pack_scratch_bytes());
    std::vector<Index> panel_held(thread_count(), -1);
    const auto packed_panel = [&](Index panel, int worker) -> const char* {
      if (pack) return pack->data() + panel * panels.panel_bytes();
      char* own = own_panels.of(worker);
      if (std::exchange(panel_held[worker], panel) != panel) {
        panels.pack(arguments[kY].data, panel, own, own + panels.panel_bytes(), worker);
      }
      return own;
    };

    // An integer product that skips the float32 tile keeps all its digits.
    const bool is_exact = !tiling_.has_epilogue(arguments) && item_size(out.dtype) >= 4;
    const Index blocks = tiling_.row_blocks(), per_batch = blocks * panels.count();
    const auto multiply = [&](Index task, int worker) {
      const Index within = task % per_batch;
      const Index panel = pack ? within % panels.count() : within / blocks;
      const Tile tile =
          tiling_.tile(task / per_batch, pack ? within / panels.count() : within % blocks,
                       panel * panels.width(), panels.width());
      const Index row = tiling_.x_matrix(tile.batch) * shape.rows + tile.row;
      const char* y = packed_panel(tiling_.y_matrix(tile.batch) * panels.count() + panel, worker);
      float* values = tiles.of<float>(worker);
      panels.multiply(x + row * panels.row_bytes(), tile.rows, y, values, scratchpads.of(worker),
                      worker);
      if (panels.is_integer()) {
        panels.dequantize(quantization, sums.empty() ? nullptr : &sums[row], panel, y, values,
                          tile.rows, tile.columns,
                          is_exact ? out + tiling_.offset(tile) : floats(values),
                          is_exact ? shape.columns : panels.width());
        if (is_exact) return;
      }
      tiling_.finish(arguments, tile, {values, panels.width()}, out);
    };
    parallel_for(task_count(),
                 2 * (tiling_.most_rows() + 4) * shape.depth * panels.width() + kCallCost,
                 [&](Index begin, Index end, int worker) {
                   for (Index task = begin; task < end; ++task) multiply(task, worker);
                 });
  }

  Tiling tiling_;
  bool packs_only_residents_, stages_x_ = false;
  std::optional<Panels> panels_;
  std::string name_;
};

}  // namespace

KernelPtr make_product(const ProductShape& shape, Function activation, DType residual, DType out) {
  const SingleThreaded single_threaded;
  return std::make_shared<Product>(shape, activation, residual, out);
}

}  // namespace kernelserve
