// Resizing along one axis. oneDNN's resampling has one way to place its samples, and no cubic.
#include <cmath>
#include <cstring>

#include "core/threads.h"
#include "kernels/windows.h"

namespace kernelserve {
namespace {

// Keys' cubic convolution kernel, at a distance of at most 2.
double cubic(double distance, double a) {
  return distance <= 1 ? ((a + 2) * distance - (a + 3)) * distance * distance + 1
                       : a * (((distance - 5) * distance + 8) * distance - 4);
}

class Resize final : public Kernel {
 public:
  Resize(Index outer, Index size, Index inner, Index out, const Sampling& sampling, DType dtype)
      : outer_(outer), size_(size), inner_(inner), out_(out), sampling_(sampling), dtype_(dtype) {}

  const char* run(Arguments& arguments) const override {
    const Index entries = sampling_.taps * out_;
    const Block positions(entries * sizeof(std::int32_t)), weights(entries * sizeof(float));
    parallel_for(out_, 1000, [&](Index begin, Index end, int) {
      for (Index at = begin; at < end; ++at) {
        place(at, positions.data<std::int32_t>() + at, weights.data<float>() + at);
      }
    });
    const Interpolation table{sampling_.taps, out_, positions.data<std::int32_t>(),
                              weights.data<float>()};

    const Source x = arguments[0].source(dtype_);
    const Target out = arguments.allocate(0, dtype_, outer_ * out_ * inner_);
    parallel_for(outer_ * out_, 2 * inner_ * kCostPerElement, [&](Index begin, Index end, int) {
      for (Index line = begin / out_, first = begin % out_; begin < end; ++line, first = 0) {
        const Range outputs{first, std::min(out_, first + end - begin)};
        sample(x + line * size_ * inner_, table, outputs, out + begin * inner_);
        begin += outputs.size();
      }
    });
    return "kernelserve:resize";
  }

  Index scratch_bytes() const override {
    return sampling_.taps * out_ * (sizeof(std::int32_t) + sizeof(float));
  }

 private:
  // Fills one output's column of the table. Past the ends, the last pixel repeats.
  void place(Index output, std::int32_t* positions, float* weights) const {
    const Index taps = sampling_.taps;
    const double centre = (output * sampling_.step + sampling_.start) / sampling_.divisor;
    const double first = std::floor(centre) - (taps == 4 ? 1 : 0);
    double shares[4], total = 0;
    for (Index tap = 0; tap < taps; ++tap) {
      const double at = first + tap, inside = std::clamp<double>(at, 0, size_ - 1);
      const double distance = std::abs(centre - at);
      positions[tap * out_] = static_cast<std::int32_t>(inside);
      shares[tap] = taps == 4 ? cubic(distance, sampling_.cubic_coefficient) : 1 - distance;
      if (sampling_.exclude_outside && at != inside) shares[tap] = 0;
      total += shares[tap];
    }
    if (!sampling_.exclude_outside || total == 0) total = 1;
    for (Index tap = 0; tap < taps; ++tap)
      weights[tap * out_] = static_cast<float>(shares[tap] / total);
  }

  void sample(Source x, const Interpolation& table, Range outputs, Target out) const {
    if (item_size(dtype_) == sizeof(float)) {
      loops().windows->interpolate(static_cast<const float*>(x.data), size_, inner_, table, outputs,
                                   static_cast<float*>(out.data));
      return;
    }
    for (Index at = outputs.begin; at < outputs.end; ++at, out = out + inner_) {
      std::memcpy(out.data, (x + table.positions[at] * inner_).data, inner_ * item_size(dtype_));
    }
  }

  Index outer_, size_, inner_, out_;
  Sampling sampling_;
  DType dtype_;
};

}  // namespace

KernelPtr make_resize(Index outer, Index size, Index inner, Index out, const Sampling& sampling,
                      DType dtype) {
  return std::make_shared<Resize>(outer, size, inner, out, sampling, dtype);
}

}  // namespace kernelserve
