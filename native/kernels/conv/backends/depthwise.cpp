// Depthwise convolution by a microkernel of ours. oneDNN's loads an input for every multiplication,
// and so reaches less than half of the CPU's speed.
#include "core/threads.h"
#include "kernels/conv/convolution.h"
#include "kernels/gemm/matrix.h"

namespace kernelserve::convolution {
namespace {

constexpr Index kBlock = 14;         // outputs that the microkernel takes at a time, at most
constexpr Index kSpanFloats = 4096;  // of sums, which are finished from the L1 cache

class Depthwise final : public Kernel {
 public:
  Depthwise(const ConvolutionShape& shape, const Epilogue& epilogue)
      : shape_(shape),
        epilogue_(epilogue),
        channels_(shape.groups),
        span_(std::max<Index>(kSpanFloats / channels_ / kBlock, 1) * kBlock) {}

  void prepare(const Arguments& arguments) const override {
    if (knows_zero_points(arguments)) pack(arguments, true);
  }

  const char* run(Arguments& arguments) const override {
    check_zero_points(shape_, arguments);
    const auto weights = pack(arguments, false);
    const Block widened(widened_bytes());
    const float* x = as_real(arguments, widened.data<float>());

    const Window& window = shape_.window;
    const Index width = window.columns.out, spans = ceil_div(width, span_);
    const Index pixels = shape_.images * window.out_pixels();
    const Finisher finisher(epilogue_, arguments, pixels, channels_);
    const bool in_registers =
        finisher.is_one_combination() && !is_integer(shape_) && !arguments.has(kResidual);
    const Combination terms = in_registers ? finisher.combination_at(0, 0) : Combination{};
    const Block totals(totals_bytes());
    const Scratch line_lists(line_list_bytes()), tiles(tile_bytes());
    const auto run_span = [&](Index line, Range span, int worker) {
      auto* lines = line_lists.of<DepthwiseLine>(worker);
      Index count = 0;
      for_each_line_under(window, {window, line}, [&](Index first_pixel, Index i, Index j) {
        const Index tap = (i * window.rows.kernel + j) * window.columns.kernel;
        lines[count++] = {x + first_pixel * channels_, weights->data<float>() + tap * channels_};
      });
      const Range written{line * width + span.begin, line * width + span.end};
      float* sums = floats_for(finisher.out() + written.begin * channels_, tiles.of<float>(worker));
      float* total = nullptr;
      if (shape_.averages) {
        total = totals.data<float>() + (line * spans + span.begin / span_) * channels_;
        std::fill_n(total, channels_, 0.0f);
      }
      microkernels().windows->depthwise(
          {lines, lines + count, terms, in_registers ? total : nullptr}, window.columns, span,
          channels_, sums);
      if (in_registers) return;
      finisher.finish({sums, channels_}, written, {0, channels_});
      if (total) microkernels().sum_rows(sums, span.size(), channels_, total);
    };
    parallel_for(pixels / width * spans,
                 std::min(span_, width) * channels_ * (2 * window.taps() + 32),
                 [&](Index begin, Index end, int worker) {
                   for (Index task = begin; task < end; ++task) {
                     const Index first = task % spans * span_;
                     run_span(task / spans, {first, std::min(first + span_, width)}, worker);
                   }
                 });
    if (shape_.averages) average(totals.data<float>(), arguments);
    return "kernelserve:depthwise";
  }

  Index scratch_bytes() const override {
    return 2 * pack_bytes() + widened_bytes() + totals_bytes() +
           thread_count() * (line_list_bytes() + tile_bytes());
  }

 private:
  Index x_count() const { return shape_.images * shape_.window.pixels() * channels_; }
  Index widened_bytes() const { return shape_.x == DType::float32 ? 0 : x_count() * sizeof(float); }
  Index pack_bytes() const { return shape_.window.taps() * channels_ * sizeof(float); }
  Index tile_bytes() const { return span_ * channels_ * sizeof(float); }
  Index line_list_bytes() const {
    return shape_.window.planes.kernel * shape_.window.rows.kernel * sizeof(DepthwiseLine);
  }

  Index spans_of_image() const {
    const Window& window = shape_.window;
    return window.planes.out * window.rows.out * ceil_div(window.columns.out, span_);
  }
  Index totals_bytes() const {
    return shape_.averages ? shape_.images * spans_of_image() * channels_ * sizeof(float) : 0;
  }

  // Each span has a total of its own, so the mean does not depend on which worker took which.
  void average(const float* totals, Arguments& arguments) const {
    auto* means =
        static_cast<float*>(arguments.allocate(1, DType::float32, shape_.images * channels_).data);
    const Index spans = spans_of_image(), pixels = shape_.window.out_pixels();
    parallel_for(shape_.images, spans * channels_ * kCostPerElement,
                 [&](Index begin, Index end, int) {
                   std::vector<double> sums(channels_);
                   for (Index image = begin; image < end; ++image) {
                     std::fill(sums.begin(), sums.end(), 0);
                     for (Index span = image * spans; span < (image + 1) * spans; ++span) {
                       for (Index i = 0; i < channels_; ++i)
                         sums[i] += totals[span * channels_ + i];
                     }
                     for (Index i = 0; i < channels_; ++i)
                       means[image * channels_ + i] = sums[i] / pixels;
                   }
                 });
  }

  // float32 [taps, channels]
  std::shared_ptr<Block> pack(const Arguments& arguments, bool only_kept) const {
    const Index taps = shape_.window.taps();
    const auto fill = [&](char* to) {
      const Block filters(pack_bytes());
      read_centred_filters(shape_, arguments, {0, channels_}, floats(filters.data<float>()));
      copy_matrix(floats(filters.data<float>()), {1, taps}, to, {channels_, 1}, taps, channels_);
    };
    return packed_weight(shape_, arguments[kWeight], with_zero_points({kDepthwisePack}, arguments),
                         pack_bytes(), only_kept, fill);
  }

  // x as floats, less its zero point.
  const float* as_real(const Arguments& arguments, float* widened) const {
    if (shape_.x == DType::float32) return arguments[kX].as<float>();
    parallel_spans(x_count(), [&](Index at, Index size) {
      microkernels().convert(arguments[kX].source(shape_.x) + at, floats(widened + at), size);
      subtract(arguments.scalar_or(kXZeroPoint, 0), floats(widened + at), size);
    });
    return widened;
  }

  ConvolutionShape shape_;
  Epilogue epilogue_;
  Index channels_, span_;
};

}  // namespace

KernelPtr make_depthwise(const ConvolutionShape& shape, const Epilogue& epilogue) {
  return std::make_shared<Depthwise>(shape, epilogue);
}

}  // namespace kernelserve::convolution
