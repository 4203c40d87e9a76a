// The second half of a transposed convolution. The first multiplies each pixel by every tap, so no
// work goes to the zeros that a stride would put between the pixels.
#include "core/threads.h"
#include "kernels/conv/convolution.h"

namespace kernelserve {
namespace {

constexpr Index kSpanFloats = 4096;

// Calls body(input, tap) for each pair that falls on this output.
template <class Body>
void for_each_source(const Axis& axis, Index output, const Body& body) {
  for (Index tap = 0; tap < axis.kernel; ++tap) {
    const Index at = output + axis.before - tap * axis.dilation;
    if (at >= 0 && at % axis.stride == 0 && at / axis.stride < axis.size)
      body(at / axis.stride, tap);
  }
}

class OverlapAdd final : public Kernel {
 public:
  OverlapAdd(Index images, Index groups, Index channels, const Window& window,
             const Epilogue& epilogue)
      : images_(images),
        groups_(groups),
        per_group_(channels),
        channels_(groups * channels),
        span_(std::min(window.columns.out, std::max<Index>(kSpanFloats / channels_, 32))),
        window_(window),
        epilogue_(epilogue) {}

  const char* run(Arguments& arguments) const override {
    const Index width = window_.columns.out, spans = ceil_div(width, span_);
    const Index pixels = images_ * window_.out_pixels();
    const convolution::Finisher finisher(epilogue_, arguments, pixels, channels_);
    const Scratch scratches(span_ * channels_ * sizeof(float));
    parallel_for(pixels / width * spans, 4 * span_ * channels_ * kCostPerElement,
                 [&](Index begin, Index end, int worker) {
                   for (Index task = begin; task < end; ++task) {
                     const Index line = task / spans, first = task % spans * span_;
                     const Range span{first, std::min(first + span_, width)};
                     float* sums = floats_for(finisher.out() + (line * width + first) * channels_,
                                              scratches.of<float>(worker));
                     add_up(arguments[0].as<float>(), {window_, line}, span, sums);
                     finisher.finish({sums, channels_},
                                     {line * width + span.begin, line * width + span.end},
                                     {0, channels_});
                   }
                 });
    return "kernelserve:overlap_add";
  }

  Index scratch_bytes() const override {
    return thread_count() * span_ * channels_ * sizeof(float);
  }

 private:
  void add_up(const float* x, const Line& line, Range span, float* sums) const {
    std::fill_n(sums, span.size() * channels_, 0.0f);
    for_each_source(window_.planes, line.plane, [&](Index plane, Index i) {
      for_each_source(window_.rows, line.row, [&](Index row, Index j) {
        const Index source = (line.image * window_.planes.size + plane) * window_.rows.size + row;
        add_line(x, source * window_.columns.size,
                 (i * window_.rows.kernel + j) * window_.columns.kernel, span, sums);
      });
    });
  }

  void add_line(const float* x, Index first_pixel, Index first_tap, Range span, float* sums) const {
    const Axis& axis = window_.columns;
    const Index taps = window_.taps();
    for (Index tap = 0; tap < axis.kernel; ++tap) {
      const Index start = axis.position(0, tap) - span.begin;
      const Range inputs = steps_within(start, axis.stride, axis.size, span.size());
      const Index step = inputs.size() > 1 ? axis.stride * channels_ : 0;
      for (Index group = 0; inputs.size() > 0 && group < groups_; ++group) {
        const Index from =
            ((first_pixel + inputs.begin) * groups_ + group) * taps + first_tap + tap;
        float* to = sums + (start + inputs.begin * axis.stride) * channels_ + group * per_group_;
        microkernels().finish_tile({to, step}, nullptr, {x + from * per_group_, taps * channels_},
                                   {to, step}, inputs.size(), per_group_);
      }
    }
  }

  Index images_, groups_, per_group_, channels_, span_;
  Window window_;
  Epilogue epilogue_;
};

}  // namespace

KernelPtr make_overlap_add(Index images, Index groups, Index channels, const Window& window,
                           const Epilogue& epilogue) {
  return std::make_shared<OverlapAdd>(images, groups, channels, window, epilogue);
}

}  // namespace kernelserve
