// Pooling, by our microkernels: oneDNN's maximum loses NaN and -infinity, and its average cannot
// leave out what ceil_mode adds. A small window takes one pass. The lines under a large one are
// merged first, and then pooled along.
#include <cmath>

#include "core/threads.h"
#include "kernels/conv/windows.h"

namespace kernelserve {
namespace {

constexpr Index kSpanFloats = 4096;  // of merged lines, which stay in the L1 cache

class Pool final : public Kernel {
 public:
  Pool(Pooling pooling, Index images, Index channels, const Window& window, DType dtype, DType out)
      : pooling_(pooling),
        images_(images),
        channels_(channels),
        window_(window),
        x_(dtype),
        out_(out) {
    const Axis& axis = window.columns;
    // A span is long enough that little of what it merges is merged again for the next.
    const Index pixels = std::max(kSpanFloats / channels, 4 * std::min(axis.extent(), axis.size));
    // But wide windows that overlap must not make it outlast a range.
    window_cost_ = std::min(axis.kernel, axis.size) * channels * kCostPerElement;
    const Index most = kLongestRangeCost / 8 / std::max<Index>(window_cost_, 1);
    span_ = std::clamp<Index>(std::min(pixels / axis.stride, most), 1, axis.out);
    line_floats_ = std::min(axis.reach(span_), axis.size) * channels;
    // One pass merges a column again for each window that it is in, and wastes a vector's lanes on
    // few channels.
    takes_one_pass_ = dtype == DType::float32 && channels >= microkernels().windows->lanes &&
                      window.planes.kernel <= PooledLines::kMost / window.rows.kernel &&
                      axis.kernel <= 2 * axis.stride;
  }

  const char* run(Arguments& arguments) const override {
    const Index width = window_.columns.out, spans = ceil_div(width, span_);
    const Index pixels = images_ * window_.out_pixels();
    const Target out = arguments.allocate(0, out_, pixels * channels_);
    const Scratch scratches(scratch_each());
    const Index lines = std::min(window_.planes.kernel, window_.planes.size) *
                        std::min(window_.rows.kernel, window_.rows.size);
    parallel_for(
        pixels / width * spans, (lines + 1) * line_floats_ * kCostPerElement + span_ * window_cost_,
        [&](Index begin, Index end, int worker) {
          for (Index task = begin; task < end; ++task) {
            const Index line = task / spans, first = task % spans * span_;
            pool(arguments[0].source(x_), {window_, line}, {first, std::min(first + span_, width)},
                 out + (line * width + first) * channels_, scratches.of<float>(worker));
          }
        });
    return "kernelserve:pool";
  }

  Index scratch_bytes() const override { return thread_count() * scratch_each(); }

 private:
  Index scratch_each() const { return (2 * line_floats_ + span_ * channels_) * sizeof(float); }

  void pool(Source x, const Line& line, Range span, Target out, float* scratch) const {
    const Axis& axis = window_.columns;
    const Index start = axis.position(span.begin);
    const Range read = steps_within(start, 1, axis.reach(span.size()), axis.size);
    const Index origin = start + read.begin, count = read.size() * channels_;
    const Function merge = pooling_ == Pooling::maximum ? Function::maximum : Function::add;

    const bool padded = pooling_ == Pooling::padded_average;
    PooledLines lines{{},
                      0,
                      origin,
                      static_cast<float>(window_.planes.counted(line.plane, padded)) *
                          window_.rows.counted(line.row, padded)};
    for_each_line_under(window_, line, [&](Index first_pixel, Index, Index) {
      if (count == 0) return;
      const Source next = x + (first_pixel + origin) * channels_;
      const float* values = as_floats(next, count, lines.count ? scratch + line_floats_ : scratch);
      if (lines.count == 0 || takes_one_pass_) {
        lines.starts[lines.count++] = values;
      } else {
        microkernels().binary(merge, {lines.starts[0], count}, {values, count}, scratch, count);
        lines.starts[0] = scratch;
      }
    });

    float* result = floats_for(out, scratch + 2 * line_floats_);
    microkernels().windows->pool_line(pooling_, lines, axis, span, channels_, result);
    store_floats(result, out, span.size() * channels_);
  }

  Pooling pooling_;
  Index images_, channels_;
  Window window_;
  DType x_, out_;
  Index window_cost_, span_, line_floats_;
  bool takes_one_pass_;
};

class PoolIndices final : public Kernel {
 public:
  PoolIndices(Index images, Index channels, const Window& window, DType dtype,
              const std::array<Index, 5>& strides)
      : images_(images), channels_(channels), window_(window), x_(dtype), strides_(strides) {}

  const char* run(Arguments& arguments) const override {
    const Index pixels = images_ * window_.out_pixels(), width = window_.columns.out;
    auto* out = static_cast<Index*>(arguments.allocate(0, DType::int64, pixels * channels_).data);
    const Scratch scratches(2 * channels_ * sizeof(float));
    Index cost = 4 * (channels_ + 4) * kCostPerElement;
    for (const Axis& axis : {window_.planes, window_.rows, window_.columns}) {
      cost *= std::min(axis.kernel, axis.size);
    }
    parallel_rows(pixels, cost, [&](Index begin, Index end, int worker) {
      for (Index pixel = begin; pixel < end; ++pixel) {
        find(arguments[0].source(x_), {window_, pixel / width}, pixel % width,
             out + pixel * channels_, scratches.of<float>(worker));
      }
    });
    return "kernelserve:pool_indices";
  }

  Index scratch_bytes() const override { return thread_count() * 2 * channels_ * sizeof(float); }

 private:
  // As in NumPy's argmax, the first NaN wins.
  void find(Source x, const Line& line, Index column, Index* indices, float* best) const {
    std::fill_n(indices, channels_, -1);
    const Range taps = window_.columns.taps(column);
    Index seen = 0;
    for_each_line_under(window_, line, [&](Index first_pixel, Index i, Index j) {
      for (Index k = taps.begin; k < taps.end; ++k) {
        if ((seen += channels_) > kStage) seen = 0, throw_if_cancelled();
        const Index at = window_.columns.position(column, k);
        const Index index = line.image * strides_[0] +
                            window_.planes.position(line.plane, i) * strides_[2] +
                            window_.rows.position(line.row, j) * strides_[3] + at * strides_[4];
        const float* values =
            as_floats(x + (first_pixel + at) * channels_, channels_, best + channels_);
        for (Index c = 0; c < channels_; ++c) {
          if (indices[c] >= 0 && (values[c] <= best[c] || std::isnan(best[c]))) continue;
          best[c] = values[c];
          indices[c] = index + c * strides_[1];
        }
      }
    });
  }

  Index images_, channels_;
  Window window_;
  DType x_;
  std::array<Index, 5> strides_;
};

}  // namespace

KernelPtr make_pool(Pooling pooling, Index images, Index channels, const Window& window,
                    DType dtype, DType out) {
  return std::make_shared<Pool>(pooling, images, channels, window, dtype, out);
}

KernelPtr make_pool_indices(Index images, Index channels, const Window& window, DType dtype,
                            const std::array<Index, 5>& strides) {
  return std::make_shared<PoolIndices>(images, channels, window, dtype, strides);
}

}  // namespace kernelserve
