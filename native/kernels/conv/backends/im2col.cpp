// A convolution by im2col and a GEMM: the patches under a block of pixels are copied out as rows,
// and multiplied by panels of filters. It is exact for integers, and takes any shape.
#include <cstring>
#include <numeric>
#include <utility>

#include "core/threads.h"
#include "kernels/conv/convolution.h"
#include "kernels/gemm/batching.h"

namespace kernelserve::convolution {
namespace {

bool is_one_line(const Window& window) {
  const auto is_single = [](const Axis& axis) {
    return axis.size == 1 && axis.out == 1 && axis.kernel == 1 && axis.before == 0;
  };
  return is_single(window.planes) && is_single(window.rows);
}

class Im2col final : public Kernel {
 public:
  Im2col(const ConvolutionShape& shape, const Epilogue& epilogue)
      : shape_(shape),
        epilogue_(epilogue),
        k_(gemm_k(shape)),
        pixels_(shape.images * shape.window.out_pixels()),
        rows_(std::min(pixels_, Panels::kMostRows)),
        // Panels would take an 8-bit x for an integer GEMM, whatever the weight is.
        panels_(is_byte(shape.x) && !is_integer(shape) ? DType::float32 : shape.x,
                {filter_dtype(), {1, k_}, shape.groups, {0}, shape.precision}, k_, shape.outputs) {
    panels_.support(rows_);
    if (pixels_ % rows_ > 0) panels_.support(pixels_ % rows_);
    name_ = panels_.name(rows_);
  }

  void prepare(const Arguments& arguments) const override { pack(arguments, true); }

  const char* run(Arguments& arguments) const override {
    check_zero_points(shape_, arguments);
    const auto weights = pack(arguments, false);
    const Finisher finisher(epilogue_, arguments, pixels_, channels());
    const ZeroPoints zero_points =
        is_integer(shape_) ? zero_points_of(arguments, *weights) : ZeroPoints{};
    const Scratch patches(patch_bytes()), staged(rows_ * panels_.row_bytes());
    const Scratch row_sums(rows_ * sizeof(std::int32_t)), tiles(tile_bytes());
    const Scratch scratchpads(panels_.scratchpad_bytes());
    std::vector<Index> held(thread_count(), -1);  // the patches that each worker has staged
    std::vector<Patches> gathered(thread_count());
    const bool in_place = shape_.x == DType::float32 && panels_.reads_in_place();

    const auto multiply = [&](Index task, int worker) {
      const Index part = task / panels_.count(), panel = task % panels_.count();
      const Index block = part / shape_.groups, group = part % shape_.groups;
      const Range pixels{block * rows_, std::min((block + 1) * rows_, pixels_)};
      auto* sums = zero_points.of_weight ? row_sums.of<std::int32_t>(worker) : nullptr;
      if (std::exchange(held[worker], part) != part) {
        const Patches rows = gathered[worker] =
            gather(arguments, pixels, group, patches.of(worker));
        if (!in_place) stage(rows, pixels.size(), zero_points, staged.of(worker), sums);
      }
      const Rows<float> tile{tiles.of<float>(worker), panels_.width()};
      const char* filters = filters_of(*weights, group, panel);
      if (in_place) {
        const auto& [rows, stride] = gathered[worker];
        panels_.multiply_in_place({static_cast<const float*>(rows.data), stride}, pixels.size(),
                                  filters, tile.data);
      } else {
        panels_.multiply(staged.of(worker), pixels.size(), filters, tile.data,
                         scratchpads.of(worker), worker);
      }
      finish(finisher, zero_points, sums, tile, pixels, channels_of(group, panel));
    };
    parallel_for(ceil_div(pixels_, rows_) * shape_.groups * panels_.count(),
                 rows_ * panels_.width() * (k_ + 64), [&](Index begin, Index end, int worker) {
                   for (Index task = begin; task < end; ++task) multiply(task, worker);
                 });
    return name_.c_str();
  }

  // With more pixels, a call has whole blocks of its own.
  const void* shared_weight(const Arguments& arguments) const override {
    return pixels_ < 4 * Panels::kMostRows ? arguments[kWeight].resident : nullptr;
  }

  bool can_batch_with(const Arguments& arguments, const Member& other) const override {
    const auto* im2col = dynamic_cast<const Im2col*>(other.kernel);
    const auto weights = im2col ? pack(arguments, true) : nullptr;
    return weights && weights == im2col->pack(*other.arguments, true);
  }

  const char* run_batched(const std::vector<Member>& members) const override;

  Index scratch_bytes() const override {
    const Index running =
        patch_bytes() + rows_ * panels_.row_bytes() + tile_bytes() + panels_.scratchpad_bytes();
    return pack_bytes() + filter_bytes() +
           thread_count() * std::max(running, panels_.pack_scratch_bytes());
  }
  Index held_bytes() const override { return panels_.held_bytes(); }

 private:
  // The zero points as the GEMM sees them: it takes x as unsigned and the weight as signed.
  struct ZeroPoints {
    Index x = 0;
    bool of_weight = false;  // whether any of the weight's is not 0
    std::vector<std::uint32_t> weight, column_terms;
  };

  struct Patches {
    Source first;
    Index stride;
  };

  Index channels() const { return shape_.groups * shape_.outputs; }
  DType filter_dtype() const { return is_integer(shape_) ? DType::int8 : shape_.weight; }
  Index filter_bytes() const { return channels() * k_ * item_size(shape_.weight); }
  Index patch_bytes() const { return rows_ * k_ * item_size(shape_.x); }
  Index tile_bytes() const { return rows_ * panels_.width() * sizeof(float); }
  // The panels, and then the sum of each integer filter.
  Index pack_bytes() const { return panels_.pack_bytes() + channels() * sizeof(std::int32_t); }

  std::shared_ptr<Block> pack(const Arguments& arguments, bool only_kept) const {
    const PackLayout key{kIm2colPack, is_integer(shape_), panels_.takes_as_is(DType::bfloat16),
                         static_cast<Index>(shape_.precision)};
    return packed_weight(shape_, arguments[kWeight], key, pack_bytes(), only_kept,
                         [&](char* to) { fill(arguments[kWeight].data, to); });
  }

  void fill(const char* weight, char* to) const {
    const Block filters(filter_bytes());
    auto* sums = reinterpret_cast<std::int32_t*>(to + panels_.pack_bytes());
    parallel_for(channels(), 4 * k_ * kCostPerElement, [&](Index begin, Index end, int) {
      read_filters(shape_, weight, {begin, end},
                   Target{shape_.weight, filters.data()} + begin * k_);
      for (Index channel = begin; is_integer(shape_) && channel < end; ++channel) {
        auto* filter = filters.data<std::int8_t>() + channel * k_;
        if (shape_.weight == DType::uint8) {
          std::for_each(filter, filter + k_, [](std::int8_t& each) { each ^= -128; });
        }
        sums[channel] = std::accumulate(filter, filter + k_, 0);
      }
    });
    const Scratch scratches(panels_.pack_scratch_bytes());
    parallel_for(shape_.groups * panels_.count(), 2 * k_ * panels_.width() * kCostPerElement,
                 [&](Index begin, Index end, int worker) {
                   for (Index panel = begin; panel < end; ++panel) {
                     panels_.pack(filters.data(), panel, to + panel * panels_.panel_bytes(),
                                  scratches.of(worker), worker);
                   }
                 });
  }

  ZeroPoints zero_points_of(const Arguments& arguments, const Block& weights) const {
    const auto* sums =
        reinterpret_cast<const std::uint32_t*>(weights.data() + panels_.pack_bytes());
    ZeroPoints result;
    result.x = static_cast<Index>(arguments.scalar_or(kXZeroPoint, 0)) +
               (shape_.x == DType::int8 ? 128 : 0);
    for (Index channel = 0; channel < channels(); ++channel) {
      const auto given = static_cast<int>(of_channel(arguments, kWeightZeroPoint, channel, 0));
      result.weight.push_back(given - (shape_.weight == DType::uint8 ? 128 : 0));
      result.column_terms.push_back(static_cast<std::uint32_t>(result.x) * sums[channel]);
      result.of_weight |= result.weight.back() != 0;
    }
    return result;
  }

  // One group's patches, each [taps, inputs]: in x itself if each is a run of it, else in `to`.
  Patches gather(const Arguments& arguments, Range pixels, Index group, char* to) const {
    const Window& window = shape_.window;
    const Axis& columns = window.columns;
    const Source x = arguments[kX].source(shape_.x) + group * shape_.inputs;
    const Index inputs = shape_.groups * shape_.inputs;
    if (is_pointwise(window)) return {x + pixels.begin * inputs, inputs};

    const Index tap_bytes = shape_.inputs * item_size(shape_.x);
    const bool is_dense = shape_.groups == 1 && columns.dilation == 1;
    const Index image = pixels.begin / columns.out, start = pixels.begin % columns.out;
    if (is_dense && is_one_line(window) && start + pixels.size() <= columns.out &&
        columns.position(start) >= 0 &&
        columns.position(start + pixels.size() - 1, columns.kernel - 1) < columns.size) {
      return {x + (image * columns.size + columns.position(start)) * inputs,
              columns.stride * inputs};
    }
    const auto padding = static_cast<int>(arguments.scalar_or(kXZeroPoint, 0));
    std::memset(to, padding, pixels.size() * window.taps() * tap_bytes);
    for (Index pixel = pixels.begin; pixel < pixels.end;) {
      const Index line = pixel / columns.out, first = pixel % columns.out;
      const Index count = std::min(columns.out - first, pixels.end - pixel);
      for_each_line_under(window, {window, line}, [&](Index origin, Index i, Index j) {
        for (Index at = 0; at < count; ++at) {
          const Index tap = (pixel - pixels.begin + at) * window.taps() +
                            (i * window.rows.kernel + j) * columns.kernel;
          const Range taps = columns.taps(first + at);
          const Index run = is_dense ? taps.size() : 1;
          for (Index k = taps.begin; k < taps.end; k += run) {
            const Source from = x + (origin + columns.position(first + at, k)) * inputs;
            std::memcpy(to + (tap + k) * tap_bytes, from.data, run * tap_bytes);
          }
        }
      });
      pixel += count;
    }
    return {{shape_.x, to}, k_};
  }

  void stage(const Patches& patches, Index rows, const ZeroPoints& zero_points, char* to,
             std::int32_t* sums) const {
    panels_.stage(patches.first, {patches.stride, 1}, rows, to, sums);
    for (Index row = 0; sums && row < rows; ++row) sums[row] -= k_ * zero_points.x;
  }

  const char* filters_of(const Block& weights, Index group, Index panel) const {
    return weights.data() + (group * panels_.count() + panel) * panels_.panel_bytes();
  }

  Range channels_of(Index group, Index panel) const {
    const Index first = group * shape_.outputs + panel * panels_.width();
    return {first, std::min(first + panels_.width(), (group + 1) * shape_.outputs)};
  }

  void finish(const Finisher& finisher, const ZeroPoints& zero_points, const std::int32_t* row_sums,
              Rows<float> tile, Range pixels, Range columns) const {
    // Integers that nothing changes keep all their digits by never becoming floats.
    const bool stays_integer =
        is_integer(shape_) && epilogue_.out == DType::int32 && !finisher.changes_sums();
    if (is_integer(shape_)) {
      const ZeroPointTerms terms{&zero_points.column_terms[columns.begin],
                                 &zero_points.weight[columns.begin], row_sums};
      microkernels().windows->remove_zero_points(tile, terms, pixels.size(), columns.size(),
                                                 !stays_integer);
    }
    if (!stays_integer) return finisher.finish({tile.data, tile.stride}, pixels, columns);
    const Target out = finisher.out() + (pixels.begin * channels() + columns.begin);
    copy_matrix({DType::int32, tile.data}, {tile.stride, 1}, out.data, {channels(), 1},
                pixels.size(), columns.size());
  }

  ConvolutionShape shape_;
  Epilogue epilogue_;
  Index k_, pixels_, rows_;
  Panels panels_;
  BatchedPanels batched_panels_;
  std::string name_;
};

// A block of rows takes its patches from several members.
const char* Im2col::run_batched(const std::vector<Member>& members) const {
  struct Call {
    const Im2col& kernel;
    const Arguments& arguments;
    Finisher finisher;
    ZeroPoints zero_points;
  };
  const auto weights = pack(*members[0].arguments, false);
  std::vector<Call> calls;
  BatchedRows rows;
  for (const auto& [kernel, arguments] : members) {
    const Im2col& own = static_cast<const Im2col&>(*kernel);
    check_zero_points(own.shape_, *arguments);
    calls.push_back({own, *arguments, Finisher(own.epilogue_, *arguments, own.pixels_, channels()),
                     is_integer(shape_) ? own.zero_points_of(*arguments, *weights) : ZeroPoints{}});
    rows.add(own.pixels_);
  }
  const Panels& panels = batched_panels_.like(panels_);
  const Index most = rows.block_rows(), width = panels.width();
  const Scratch patches(most * k_ * sizeof(float)), staged(most * panels.row_bytes());
  const Scratch row_sums(most * sizeof(std::int32_t)), tiles(most * width * sizeof(float));
  const Scratch scratchpads(panels.scratchpad_bytes());
  std::vector<Index> held(thread_count(), -1);

  const auto multiply = [&](Index part, Index panel, int worker) {
    const Index block = part / shape_.groups, group = part % shape_.groups;
    const auto sums_of = [&](const BatchedRows::Piece& piece) {
      const bool has_sums = calls[piece.member].zero_points.of_weight;
      return has_sums ? row_sums.of<std::int32_t>(worker) + piece.offset : nullptr;
    };
    if (std::exchange(held[worker], part) != part) {
      rows.for_each_piece(block, [&](const BatchedRows::Piece& piece) {
        const Call& call = calls[piece.member];
        const Range pixels{piece.row, piece.row + piece.rows};
        call.kernel.stage(call.kernel.gather(call.arguments, pixels, group, patches.of(worker)),
                          piece.rows, call.zero_points,
                          staged.of(worker) + piece.offset * panels.row_bytes(), sums_of(piece));
      });
    }
    panels.multiply(staged.of(worker), rows.rows_in(block), filters_of(*weights, group, panel),
                    tiles.of<float>(worker), scratchpads.of(worker), worker);
    rows.for_each_piece(block, [&](const BatchedRows::Piece& piece) {
      const Call& call = calls[piece.member];
      call.kernel.finish(call.finisher, call.zero_points, sums_of(piece),
                         {tiles.of<float>(worker) + piece.offset * width, width},
                         {piece.row, piece.row + piece.rows}, channels_of(group, panel));
    });
  };
  parallel_for(rows.blocks() * shape_.groups * panels.count(), most * width * (k_ + 64),
               [&](Index begin, Index end, int worker) {
                 for (Index task = begin; task < end; ++task) {
                   multiply(task / panels.count(), task % panels.count(), worker);
                 }
               });
  return batched_panels_.name();
}

}  // namespace

KernelPtr make_im2col(const ConvolutionShape& shape, const Epilogue& epilogue) {
  return std::make_shared<Im2col>(shape, epilogue);
}

}  // namespace kernelserve::convolution
