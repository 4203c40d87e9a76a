// matmul: a batch of GEMMs, each [M, K] by [K, N], with an epilogue.
#include <utility>

#include "core/threads.h"
#include "kernels/gemm/backends/onednn_blas.h"
#include "kernels/gemm/backends/tiny.h"
#include "kernels/gemm/batching.h"
#include "kernels/gemm/tiling.h"

namespace kernelserve {
namespace {

using namespace matmul;

constexpr Index kCallCost = 20'000;  // of one call to oneDNN

// Reads both float32 operands where they lie.
const char* multiply_unpacked(GemmBackend backend, const Tiling& tiling, Arguments& arguments) {
  constexpr Index kWidth = 256;
  const MatmulShape& shape = tiling.shape();
  const Target out = tiling.allocate(arguments);
  const Strides x_strides = tiling.x_strides(), y_strides = tiling.y_strides();
  const Index strips = ceil_div(shape.n, kWidth), width = std::min(kWidth, shape.n);
  const Scratch tiles(tiling.most_rows() * width * sizeof(float));
  const bool is_final = !tiling.has_epilogue(arguments) && out.dtype == DType::float32;
  const bool is_tiny = backend == GemmBackend::tiny;

  const auto multiply = [&](const Tile& tile, int worker) {
    const float* x = arguments[kX].as<float>() + tile.row * x_strides.row +
                     tiling.x_matrix(tile.batch) * shape.m * shape.k;
    const float* y = arguments[kY].as<float>() + tile.column * y_strides.column +
                     tiling.y_matrix(tile.batch) * shape.k * shape.n;
    const Rows<float> sums =
        is_final ? Rows<float>{static_cast<float*>(out.data) + tiling.offset(tile), shape.n}
                 : Rows<float>{tiles.of<float>(worker), tile.columns};
    if (is_tiny) {
      tiny_gemm(x, x_strides, y, y_strides, tile.rows, shape.k, tile.columns, sums);
    } else {
      sgemm({x, shape.x.transposed ? shape.m : shape.k, shape.x.transposed},
            {y, shape.y.transposed ? shape.k : shape.n, shape.y.transposed}, tile.rows, shape.k,
            tile.columns, 1, 0, sums);
    }
    if (!is_final) tiling.finish(arguments, tile, sums, out);
  };
  const Index per_batch = tiling.row_blocks() * strips;
  parallel_for(tiling.batches() * per_batch,
               2 * (tiling.most_rows() + 4) * shape.k * width + kCallCost,
               [&](Index begin, Index end, int worker) {
                 for (Index task = begin; task < end; ++task) {
                   multiply(tiling.tile(task / per_batch, task % per_batch / strips,
                                        task % strips * kWidth, kWidth),
                            worker);
                 }
               });
  return is_tiny ? kTinyGemmName : kGemmName;
}

class Matmul final : public Kernel {
 public:
  Matmul(const MatmulShape& shape, Function activation, DType residual, DType out)
      : tiling_(shape, activation, residual, out) {
    GemmProblem problem = problem_of(shape);
    problem.m = shape.m;
    problem.batches = tiling_.batches();
    GemmChoice choice = select_gemm(problem);
    unpacked_ = choice.unpacked;
    if (!choice.packed) return;

    panels_ = panels_of(shape, std::move(*choice.packed));
    panels_->support(tiling_.last_rows());
    if (tiling_.row_blocks() > 1) panels_->support(Panels::kMostRows);
    name_ = panels_->name(shape.m);
    stages_x_ = shape.x.transposed || !panels_->takes_as_is(shape.x.dtype);
  }

  void prepare(const Arguments& arguments) const override {
    if (!pack_of(arguments) && unpacked_ == GemmBackend::onednn_blas) generate_sgemm_code();
  }

  bool reads_only_pack(int input) const override {
    return panels_ && (input == kY || (input >= kYScale && tiling_.shape().blocks));
  }

  const char* run(Arguments& arguments) const override {
    const Pack pack = pack_of(arguments);
    if (!pack && unpacked_) return multiply_unpacked(*unpacked_, tiling_, arguments);
    multiply_packed(arguments, pack);
    return name_.c_str();
  }

  const void* shared_weight(const Arguments& arguments) const override {
    return panels_ && tiling_.batches() == 1 ? arguments[kY].resident : nullptr;
  }

  bool can_batch_with(const Arguments& own, const Member& other) const override {
    const auto* peer = dynamic_cast<const Matmul*>(other.kernel);
    if (!peer || peer->panels_->pack_key() != panels_->pack_key()) return false;
    const auto is_shared = [&](int input) {
      const Buffer *mine = own.find(input), *theirs = other.arguments->find(input);
      return !mine || (mine->resident && mine->resident == theirs->resident);
    };
    return !tiling_.shape().blocks || (is_shared(kYScale) && is_shared(kYZeroPoint));
  }

  const char* run_batched(const std::vector<Member>& members) const override;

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
    std::vector<std::int32_t> sums;  // of each of x's rows, if y has zero points
    bool is_exact;  // an integer GEMM that skips the float32 tile keeps all its digits
  };

  static Weight weight_of(const Arguments& arguments) {
    return {arguments[kY], arguments.find(kYScale), arguments.find(kYZeroPoint)};
  }
  Pack pack_of(const Arguments& arguments) const {
    if (!panels_) return {};
    return panels_->smallest_pack(arguments[kY], arguments.find(kYScale),
                                  arguments.find(kYZeroPoint));
  }

  Destination destination(Arguments& arguments) const {
    Destination to{
        tiling_.allocate(arguments),
        panels_->quantization(arguments.scalar_or(kXScale, 1), arguments.scalar_or(kXZeroPoint, 0),
                              arguments.find(kYScale), arguments.find(kYZeroPoint)),
        {},
        false};
    to.sums.resize(to.quantization.y_zero_points.empty() ? 0 : x_rows());
    to.is_exact = !tiling_.has_epilogue(arguments) && item_size(to.out.dtype) >= 4;
    return to;
  }

  // `values` are the tile's sums, and `packed` is the panel that they came from.
  void deliver(const Arguments& arguments, const Destination& to, const Tile& tile, Source packed,
               float* values) const {
    const Index width = panels_->width(), columns = tiling_.shape().n;
    if (panels_->is_integer()) {
      panels_->dequantize(to.quantization, to.sums.empty() ? nullptr : &to.sums[x_row(tile)],
                          tile.column / width, static_cast<const char*>(packed.data), values,
                          tile.rows, tile.columns,
                          to.is_exact ? to.out + tiling_.offset(tile) : floats(values),
                          to.is_exact ? columns : width);
      if (to.is_exact) return;
    }
    tiling_.finish(arguments, tile, {values, width}, to.out);
  }

  Index tile_cost(Index rows) const {
    return 2 * (rows + 4) * tiling_.shape().k * panels_->width() + kCallCost;
  }
  Index x_row(const Tile& tile) const {
    return tiling_.x_matrix(tile.batch) * tiling_.shape().m + tile.row;
  }
  Index x_rows() const { return element_count(tiling_.shape().x.batch) * tiling_.shape().m; }
  Index task_count() const { return tiling_.batches() * tiling_.row_blocks() * panels_->count(); }

  void stage_x(Source x, char* to, std::int32_t* sums) const {
    const MatmulShape& shape = tiling_.shape();
    const Index block = round_up(ceil_div(4096, shape.k), 16);
    const Strides strides = tiling_.x_strides();
    const Index blocks = ceil_div(shape.m, block);
    parallel_for(
        element_count(shape.x.batch) * blocks,
        2 * std::min(block, shape.m) * shape.k * kCostPerElement, [&](Index begin, Index end, int) {
          for (Index task = begin; task < end; ++task) {
            const Index first = task / blocks * shape.m, row = task % blocks * block;
            panels_->stage(
                x + (first * shape.k + row * strides.row), strides, std::min(block, shape.m - row),
                to + (first + row) * panels_->row_bytes(), sums ? sums + first + row : nullptr);
          }
        });
  }

  // With no pack, each worker packs a panel as it comes to it, and then goes down all the rows.
  void multiply_packed(Arguments& arguments, const Pack& pack) const {
    const Panels& panels = *panels_;
    Destination to = destination(arguments);
    const Block staged(stages_x_ ? x_rows() * panels.row_bytes() : 0);
    if (stages_x_) {
      stage_x(arguments[kX].source(tiling_.shape().x.dtype), staged.data(), to.sums.data());
    }
    const char* x = stages_x_ ? staged.data() : arguments[kX].data;

    const Scratch tiles(tiling_.most_rows() * panels.width() * sizeof(float));
    const Scratch scratchpads(panels.scratchpad_bytes() +
                              panels.widening_bytes(pack, tiling_.most_rows()));
    const Scratch own_panels(pack ? 0 : panels.panel_bytes() + panels.pack_scratch_bytes());
    std::vector<Index> panel_held(thread_count(), -1);
    const auto packed_panel = [&](Index panel, int worker) -> Source {
      if (pack) return pack.panel(panel);
      char* own = own_panels.of(worker);
      if (std::exchange(panel_held[worker], panel) != panel) {
        panels.pack(weight_of(arguments), panel, own, own + panels.panel_bytes(), worker);
      }
      return {DType::float32, own};
    };

    const Index blocks = tiling_.row_blocks(), per_batch = blocks * panels.count();
    const auto multiply = [&](Index task, Index piece, Index pieces, int worker) {
      const Index within = task % per_batch;
      const Index panel = pack ? within % panels.count() : within / blocks;
      const Tile tile =
          tiling_
              .tile(task / per_batch, pack ? within / panels.count() : within % blocks,
                    panel * panels.width(), panels.width())
              .piece(piece, pieces);
      const Source y = packed_panel(tiling_.y_matrix(tile.batch) * panels.count() + panel, worker);
      float* values = tiles.of<float>(worker);
      panels.multiply(x + x_row(tile) * panels.row_bytes(), tile.rows, y, values,
                      scratchpads.of(worker), worker);
      deliver(arguments, to, tile, y, values);
    };
    const bool may_cut = pack && panels.takes_any_rows();
    share_tiles(task_count(), may_cut ? tiling_.last_rows() : 0, tile_cost(tiling_.most_rows()),
                multiply);
  }

  Tiling tiling_;
  std::optional<GemmBackend> unpacked_;
  bool stages_x_ = false;
  std::optional<Panels> panels_;
  BatchedPanels batched_panels_;
  std::string name_;
};

// Only the multiplying is shared. Each member stages and finishes its own rows.
const char* Matmul::run_batched(const std::vector<Member>& members) const {
  const Panels& panels = batched_panels_.like(*panels_);
  Pack pack = pack_of(*members[0].arguments);
  if (!pack) pack = {panels.pack_all(weight_of(*members[0].arguments)), panels.panel_bytes()};

  const auto kernel_of = [&](Index member) -> const Matmul& {
    return static_cast<const Matmul&>(*members[member].kernel);
  };
  const Index count = members.size();
  BatchedRows rows;
  std::vector<Destination> destinations;
  for (Index member = 0; member < count; ++member) {
    rows.add(kernel_of(member).x_rows());
    destinations.push_back(kernel_of(member).destination(*members[member].arguments));
  }
  const Block staged(rows.total() * panels.row_bytes());
  const Index staging_cost = 2 * rows.total() / count * tiling_.shape().k * kCostPerElement;
  parallel_for(count, staging_cost, [&](Index begin, Index end, int) {
    for (Index member = begin; member < end; ++member) {
      const Matmul& kernel = kernel_of(member);
      kernel.stage_x((*members[member].arguments)[kX].source(kernel.tiling_.shape().x.dtype),
                     staged.data() + rows.start_of(member) * panels.row_bytes(),
                     destinations[member].sums.data());
    }
  });

  const Index width = panels.width(), blocks = rows.blocks();
  const Scratch tiles(rows.block_rows() * width * sizeof(float));
  const Scratch scratchpads(panels.scratchpad_bytes() +
                            panels.widening_bytes(pack, rows.block_rows()));
  const auto multiply = [&](Index block, Index panel, int worker) {
    const Source packed = pack.panel(panel);
    float* values = tiles.of<float>(worker);
    panels.multiply(staged.data() + block * rows.block_rows() * panels.row_bytes(),
                    rows.rows_in(block), packed, values, scratchpads.of(worker), worker);
    const Index columns = std::min(width, tiling_.shape().n - panel * width);
    rows.for_each_piece(block, [&](const BatchedRows::Piece& piece) {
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
  return batched_panels_.name();
}

}  // namespace

KernelPtr make_matmul(const MatmulShape& shape, Function activation, DType residual, DType out) {
  const SingleThreaded single_threaded;
  return std::make_shared<Matmul>(shape, activation, residual, out);
}

}  // namespace kernelserve
