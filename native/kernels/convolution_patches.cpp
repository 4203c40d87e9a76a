// A convolution as a product: the patches under a block of pixels are copied out as rows, and
// multiplied by panels of filters. It is exact for integers, and takes any shape.
#include <cstring>
#include <numeric>
#include <utility>

#include "core/threads.h"
#include "kernels/convolution.h"
#include "kernels/panels.h"

namespace kernelserve::convolution {
namespace {

class Patched final : public Kernel {
 public:
  Patched(const ConvolutionShape& shape, const Epilogue& epilogue)
      : shape_(shape),
        epilogue_(epilogue),
        depth_(depth_of(shape)),
        pixels_(shape.images * shape.window.out_pixels()),
        rows_(std::min(pixels_, Panels::kMostRows)),
        // Panels would take an 8-bit x for an integer product, whatever the weight is.
        panels_(is_byte(shape.x) && !is_integer(shape) ? DType::float32 : shape.x,
                {filter_dtype(), {1, depth_}, shape.groups}, depth_, shape.outputs) {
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

    const auto multiply = [&](Index task, int worker) {
      const Index part = task / panels_.count(), panel = task % panels_.count();
      const Index block = part / shape_.groups, group = part % shape_.groups;
      const Range pixels{block * rows_, std::min((block + 1) * rows_, pixels_)};
      auto* sums = zero_points.of_weight ? row_sums.of<std::int32_t>(worker) : nullptr;
      if (std::exchange(held[worker], part) != part) {
        const Source rows = gather(arguments, pixels, group, patches.of(worker));
        const Index stride = rows.data == patches.of(worker) ? depth_ : shape_.groups * depth_;
        panels_.stage(rows, {stride, 1}, pixels.size(), staged.of(worker), sums);
        for (Index row = 0; sums && row < pixels.size(); ++row) sums[row] -= depth_ * zero_points.x;
      }
      const Rows<float> tile{tiles.of<float>(worker), panels_.width()};
      const char* filters =
          weights->data() + (group * panels_.count() + panel) * panels_.panel_bytes();
      panels_.multiply(staged.of(worker), pixels.size(), filters, tile.data, scratchpads.of(worker),
                       worker);
      const Index first = group * shape_.outputs + panel * panels_.width();
      finish(finisher, zero_points, sums, tile, pixels,
             {first, std::min(first + panels_.width(), (group + 1) * shape_.outputs)});
    };
    parallel_for(ceil_div(pixels_, rows_) * shape_.groups * panels_.count(),
                 rows_ * panels_.width() * (depth_ + 64), [&](Index begin, Index end, int worker) {
                   for (Index task = begin; task < end; ++task) multiply(task, worker);
                 });
    return name_.c_str();
  }

  Index scratch_bytes() const override {
    const Index running =
        patch_bytes() + rows_ * panels_.row_bytes() + tile_bytes() + panels_.scratchpad_bytes();
    return pack_bytes() + filter_bytes() +
           thread_count() * std::max(running, panels_.pack_scratch_bytes());
  }
  Index held_bytes() const override { return panels_.held_bytes(); }

 private:
  // As the product sees them: it takes x as unsigned and the weight as signed.
  struct ZeroPoints {
    Index x = 0;
    bool of_weight = false;  // whether any of the weight's is not 0
    std::vector<std::uint32_t> weight, column_terms;
  };

  Index channels() const { return shape_.groups * shape_.outputs; }
  DType filter_dtype() const { return is_integer(shape_) ? DType::int8 : shape_.weight; }
  Index filter_bytes() const { return channels() * depth_ * item_size(shape_.weight); }
  Index patch_bytes() const { return rows_ * depth_ * item_size(shape_.x); }
  Index tile_bytes() const { return rows_ * panels_.width() * sizeof(float); }
  // The panels, and then the sum of each integer filter.
  Index pack_bytes() const { return panels_.pack_bytes() + channels() * sizeof(std::int32_t); }

  std::shared_ptr<Block> pack(const Arguments& arguments, bool only_kept) const {
    const PackLayout key{kPatchedPack, is_integer(shape_), panels_.takes_as_is(DType::bfloat16)};
    return packed_weight(shape_, arguments[kWeight], key, pack_bytes(), only_kept,
                         [&](char* to) { fill(arguments[kWeight].data, to); });
  }

  void fill(const char* weight, char* to) const {
    const Block filters(filter_bytes());
    auto* sums = reinterpret_cast<std::int32_t*>(to + panels_.pack_bytes());
    parallel_for(channels(), 4 * depth_ * kCostPerElement, [&](Index begin, Index end, int) {
      read_filters(shape_, weight, {begin, end},
                   Target{shape_.weight, filters.data()} + begin * depth_);
      for (Index channel = begin; is_integer(shape_) && channel < end; ++channel) {
        auto* filter = filters.data<std::int8_t>() + channel * depth_;
        if (shape_.weight == DType::uint8) {
          std::for_each(filter, filter + depth_, [](std::int8_t& each) { each ^= -128; });
        }
        sums[channel] = std::accumulate(filter, filter + depth_, 0);
      }
    });
    const Scratch scratches(panels_.pack_scratch_bytes());
    parallel_for(shape_.groups * panels_.count(), 2 * depth_ * panels_.width() * kCostPerElement,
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

  // One group's patches, each [taps, inputs]: in x itself if they are its pixels, and else in `to`.
  Source gather(const Arguments& arguments, Range pixels, Index group, char* to) const {
    const Window& window = shape_.window;
    const Axis& columns = window.columns;
    const Source x = arguments[kX].source(shape_.x) + group * shape_.inputs;
    const Index inputs = shape_.groups * shape_.inputs;
    if (is_pointwise(window)) return x + pixels.begin * inputs;

    const Index tap_bytes = shape_.inputs * item_size(shape_.x);
    const bool is_dense = shape_.groups == 1 && columns.dilation == 1;
    const auto padding = static_cast<int>(arguments.scalar_or(kXZeroPoint, 0));
    std::memset(to, padding, pixels.size() * window.taps() * tap_bytes);
    for (Index pixel = pixels.begin; pixel < pixels.end;) {
      const Index line = pixel / columns.out, first = pixel % columns.out;
      const Index count = std::min(columns.out - first, pixels.end - pixel);
      for_each_line_under(window, {window, line}, [&](Index start, Index i, Index j) {
        for (Index at = 0; at < count; ++at) {
          const Index tap = (pixel - pixels.begin + at) * window.taps() +
                            (i * window.rows.kernel + j) * columns.kernel;
          const Range taps = columns.taps(first + at);
          const Index run = is_dense ? taps.size() : 1;
          for (Index k = taps.begin; k < taps.end; k += run) {
            const Source from = x + (start + columns.position(first + at, k)) * inputs;
            std::memcpy(to + (tap + k) * tap_bytes, from.data, run * tap_bytes);
          }
        }
      });
      pixel += count;
    }
    return {shape_.x, to};
  }

  void finish(const Finisher& finisher, const ZeroPoints& zero_points, const std::int32_t* row_sums,
              Rows<float> tile, Range pixels, Range columns) const {
    // Integers that nothing changes keep all their digits by never becoming floats.
    const bool stays_integer =
        is_integer(shape_) && epilogue_.out == DType::int32 && !finisher.changes_sums();
    if (is_integer(shape_)) {
      const ZeroPointTerms terms{&zero_points.column_terms[columns.begin],
                                 &zero_points.weight[columns.begin], row_sums};
      loops().windows->remove_zero_points(tile, terms, pixels.size(), columns.size(),
                                          !stays_integer);
    }
    if (!stays_integer) return finisher.finish({tile.data, tile.stride}, pixels, columns);
    const Target out = finisher.out() + (pixels.begin * channels() + columns.begin);
    copy_matrix({DType::int32, tile.data}, {tile.stride, 1}, out.data, {channels(), 1},
                pixels.size(), columns.size());
  }

  ConvolutionShape shape_;
  Epilogue epilogue_;
  Index depth_, pixels_, rows_;
  Panels panels_;
  std::string name_;
};

}  // namespace

KernelPtr make_patched(const ConvolutionShape& shape, const Epilogue& epilogue) {
  return std::make_shared<Patched>(shape, epilogue);
}

}  // namespace kernelserve::convolution
