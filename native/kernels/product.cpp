// Batched matrix products.
#include <mutex>
#include <utility>

#include "core/threads.h"
#include "kernels/merging.h"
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

// sgemm has three families of kernels, and generates each at its first use. These calls use them
// all.
void generate_sgemm_code() {
  static std::once_flag once;
  std::call_once(once, [] {
    const float operand[2] = {};
    float out[4];
    dnnl_sgemm('N', 'N', 1, 1, 1, 1, operand, 1, operand, 1, 0, out, 1);
    dnnl_sgemm('N', 'N', 2, 2, 1, 1, operand, 1, operand, 2, 0, out, 2);
    dnnl_sgemm('N', 'T', 2, 1, 1, 1, operand, 1, operand, 1, 0, out, 1);
  });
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
                            shape.precision == DType::float32 &&
                            (is_small || shape.rows <= kFewRows);
    if (packs_only_residents_ && (!shape.y_may_be_resident || y_matrices > 1)) return;

    panels_.emplace(
        shape.x.dtype,
        PanelSource{shape.y.dtype, tiling_.y_strides(), y_matrices, {0}, shape.precision},
        shape.depth, shape.columns);
    panels_->support(tiling_.last_rows());
    if (tiling_.row_blocks() > 1) panels_->support(Panels::kMostRows);
    name_ = panels_->name(shape.rows);
    stages_x_ = shape.x.transposed || !panels_->takes_as_is(shape.x.dtype);
  }

  void prepare(const Arguments& arguments) const override {
    const bool is_packed = panels_ && panels_->resident_pack(arguments[kY]);
    if (!is_packed && packs_only_residents_) generate_sgemm_code();
  }

  bool reads_only_pack(int input) const override { return input == kY && panels_; }

  const char* run(Arguments& arguments) const override {
    const auto pack = panels_ ? panels_->resident_pack(arguments[kY]) : nullptr;
    if (!pack && packs_only_residents_) return multiply_unpacked(tiling_, arguments);
    multiply_packed(arguments, pack.get());
    return name_.c_str();
  }

  const void* shared_weight(const Arguments& arguments) const override {
    return panels_ && tiling_.batches() == 1 ? arguments[kY].resident : nullptr;
  }

  bool joins(const Arguments&, const Member& other) const override {
    const auto* product = dynamic_cast<const Product*>(other.kernel);
    return product && product->panels_->pack_key() == panels_->pack_key();
  }

  const char* run_together(const std::vector<Member>& members) const override;

  Index scratch_bytes() const override {
    if (!panels_) return 0;
    const Index workers = std::min<Index>(thread_count(), task_count());
    return (stages_x_ ? x_rows() * panels_->row_bytes() : 0) +
           workers * (panels_->panel_bytes() + panels_->pack_scratch_bytes());
  }
  Index held_bytes() const override { return panels_ ? panels_->held_bytes() : 0; }

 private:
  // What one call's tiles need on their way into its output.
  struct Destination {
    Target out;
    Quantization quantization;
    std::vector<std::int32_t> sums;  // of its rows, if y has zero points
    bool is_exact;  // an integer product that skips the float32 tile keeps all its digits
  };

  Destination destination(Arguments& arguments) const {
    Destination to{
        tiling_.allocate(arguments),
        panels_->quantization(arguments.scalar_or(kXScale, 1), arguments.scalar_or(kXZeroPoint, 0),
                              arguments.has(kYScale) ? &arguments[kYScale] : nullptr,
                              arguments.has(kYZeroPoint) ? &arguments[kYZeroPoint] : nullptr),
        {},
        false};
    to.sums.resize(to.quantization.y_zero_points.empty() ? 0 : x_rows());
    to.is_exact = !tiling_.has_epilogue(arguments) && item_size(to.out.dtype) >= 4;
    return to;
  }

  // `values` are the tile's sums, and `packed` is the panel that they came from.
  void deliver(const Arguments& arguments, const Destination& to, const Tile& tile,
               const char* packed, float* values) const {
    const Index width = panels_->width(), columns = tiling_.shape().columns;
    if (panels_->is_integer()) {
      panels_->dequantize(to.quantization, to.sums.empty() ? nullptr : &to.sums[x_row(tile)],
                          tile.column / width, packed, values, tile.rows, tile.columns,
                          to.is_exact ? to.out + tiling_.offset(tile) : floats(values),
                          to.is_exact ? columns : width);
      if (to.is_exact) return;
    }
    tiling_.finish(arguments, tile, {values, width}, to.out);
  }

  Index tile_cost(Index rows) const {
    return 2 * (rows + 4) * tiling_.shape().depth * panels_->width() + kCallCost;
  }
  Index x_row(const Tile& tile) const {
    return tiling_.x_matrix(tile.batch) * tiling_.shape().rows + tile.row;
  }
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
    const Panels& panels = *panels_;
    Destination to = destination(arguments);
    const Block staged(stages_x_ ? x_rows() * panels.row_bytes() : 0);
    if (stages_x_) {
      stage_x(arguments[kX].source(tiling_.shape().x.dtype), staged.data(), to.sums.data());
    }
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

    const Index blocks = tiling_.row_blocks(), per_batch = blocks * panels.count();
    const auto multiply = [&](Index task, int worker) {
      const Index within = task % per_batch;
      const Index panel = pack ? within % panels.count() : within / blocks;
      const Tile tile =
          tiling_.tile(task / per_batch, pack ? within / panels.count() : within % blocks,
                       panel * panels.width(), panels.width());
      const char* y = packed_panel(tiling_.y_matrix(tile.batch) * panels.count() + panel, worker);
      float* values = tiles.of<float>(worker);
      panels.multiply(x + x_row(tile) * panels.row_bytes(), tile.rows, y, values,
                      scratchpads.of(worker), worker);
      deliver(arguments, to, tile, y, values);
    };
    parallel_for(task_count(), tile_cost(tiling_.most_rows()),
                 [&](Index begin, Index end, int worker) {
                   for (Index task = begin; task < end; ++task) multiply(task, worker);
                 });
  }

  Tiling tiling_;
  bool packs_only_residents_, stages_x_ = false;
  std::optional<Panels> panels_;
  MergedPanels merged_panels_;
  std::string name_;
};

// Only the multiplying is shared. Each member stages and finishes its own rows.
const char* Product::run_together(const std::vector<Member>& members) const {
  const Panels& panels = merged_panels_.like(*panels_);
  const Buffer& y = (*members[0].arguments)[kY];
  auto pack = panels.resident_pack(y);
  if (!pack) pack = panels.pack_all(y.data);

  const auto kernel_of = [&](Index member) -> const Product& {
    return static_cast<const Product&>(*members[member].kernel);
  };
  const Index count = members.size();
  MergedRows rows;
  std::vector<Destination> destinations;
  for (Index member = 0; member < count; ++member) {
    rows.add(kernel_of(member).x_rows());
    destinations.push_back(kernel_of(member).destination(*members[member].arguments));
  }
  const Block staged(rows.total() * panels.row_bytes());
  const Index staging_cost = 2 * rows.total() / count * tiling_.shape().depth * kCostPerElement;
  parallel_for(count, staging_cost, [&](Index begin, Index end, int) {
    for (Index member = begin; member < end; ++member) {
      const Product& kernel = kernel_of(member);
      kernel.stage_x((*members[member].arguments)[kX].source(kernel.tiling_.shape().x.dtype),
                     staged.data() + rows.start_of(member) * panels.row_bytes(),
                     destinations[member].sums.data());
    }
  });

  const Index width = panels.width(), blocks = rows.blocks();
  const Scratch tiles(rows.block_rows() * width * sizeof(float));
  const Scratch scratchpads(panels.scratchpad_bytes());
  const auto multiply = [&](Index block, Index panel, int worker) {
    const char* packed = pack->data() + panel * panels.panel_bytes();
    float* values = tiles.of<float>(worker);
    panels.multiply(staged.data() + block * rows.block_rows() * panels.row_bytes(),
                    rows.rows_in(block), packed, values, scratchpads.of(worker), worker);
    const Index columns = std::min(width, tiling_.shape().columns - panel * width);
    rows.for_each_piece(block, [&](const MergedRows::Piece& piece) {
      kernel_of(piece.member)
          .deliver(*members[piece.member].arguments, destinations[piece.member],
                   {0, piece.row, piece.rows, panel * width, columns}, packed,
                   values + piece.offset * width);
    });
  };
  parallel_for(blocks * panels.count(), tile_cost(rows.block_rows()),
               [&](Index begin, Index end, int worker) {
                 for (Index task = begin; task < end; ++task) {
                   multiply(task / panels.count(), task % panels.count(), worker);
                 }
               });
  return merged_panels_.name();
}

}  // namespace

KernelPtr make_product(const ProductShape& shape, Function activation, DType residual, DType out) {
  const SingleThreaded single_threaded;
  return std::make_shared<Product>(shape, activation, residual, out);
}

}  // namespace kernelserve
