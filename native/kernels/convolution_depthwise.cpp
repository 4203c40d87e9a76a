// Depthwise convolution by a loop of ours. oneDNN's loads an input for every multiplication, and
// so reaches less than half of the CPU's speed.
#include "core/threads.h"
#include "kernels/convolution.h"
#include "kernels/matrix.h"

namespace kernelserve::convolution {
namespace {

constexpr Index kBlock = 14;         // outputs that the loop takes at a time, at most
constexpr Index kSpanFloats = 4096;  // of sums, which are finished from the L1 cache
constexpr Index kWidestVector = 16;

class Depthwise final : public Kernel {
 public:
  Depthwise(const ConvolutionShape& shape, const Epilogue& epilogue)
      : shape_(shape),
        epilogue_(epilogue),
        starts_epilogue_(can_start_epilogue(shape, epilogue)),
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
    const Epilogue unclipped = without_clip(epilogue_);
    const Epilogue& in_loop = starts_epilogue_ ? epilogue_ : unclipped;
    const float* bias = starts_epilogue_ ? arguments.floats_or_null(kBias) : nullptr;
    const Finisher finisher(starts_epilogue_ ? unclipped : epilogue_, arguments, pixels, channels_,
                            starts_epilogue_);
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
      loops().windows->depthwise({lines, lines + count, bias, in_loop.low, in_loop.high},
                                 window.columns, span, channels_, sums);
      finisher.finish({sums, channels_}, written, {0, channels_});
    };
    parallel_for(pixels / width * spans,
                 std::min(span_, width) * channels_ * (2 * window.taps() + 32),
                 [&](Index begin, Index end, int worker) {
                   for (Index task = begin; task < end; ++task) {
                     const Index first = task % spans * span_;
                     run_span(task / spans, {first, std::min(first + span_, width)}, worker);
                   }
                 });
    return "kernelserve:depthwise";
  }

  Index scratch_bytes() const override {
    return 2 * pack_bytes() + widened_bytes() + thread_count() * (line_list_bytes() + tile_bytes());
  }

 private:
  Index x_count() const { return shape_.images * shape_.window.pixels() * channels_; }
  Index widened_bytes() const { return shape_.x == DType::float32 ? 0 : x_count() * sizeof(float); }
  Index pack_bytes() const { return shape_.window.taps() * channels_ * sizeof(float); }
  Index tile_bytes() const { return span_ * channels_ * sizeof(float); }
  Index line_list_bytes() const {
    return shape_.window.planes.kernel * shape_.window.rows.kernel * sizeof(DepthwiseLine);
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
      loops().convert(arguments[kX].source(shape_.x) + at, floats(widened + at), size);
      subtract(arguments.scalar_or(kXZeroPoint, 0), floats(widened + at), size);
    });
    return widened;
  }

  ConvolutionShape shape_;
  Epilogue epilogue_;
  bool starts_epilogue_;
  Index channels_, span_;
};

}  // namespace

KernelPtr make_depthwise(const ConvolutionShape& shape, const Epilogue& epilogue) {
  const Axis& columns = shape.window.columns;
  const bool suits = shape.inputs == 1 && shape.outputs == 1 && shape.groups >= kWidestVector &&
                     columns.stride <= 2 && columns.dilation == 1 && is_exact_in_floats(shape);
  return suits ? std::make_shared<Depthwise>(shape, epilogue) : nullptr;
}

}  // namespace kernelserve::convolution
