// Each point's pixels and weights are worked out once, and then serve many channels.
#include <array>
#include <cmath>

#include "core/threads.h"
#include "kernels/conv/sampling.h"
#include "kernels/function_kernel.h"

namespace kernelserve {
namespace {

constexpr Index kPoints = 64, kChannels = 128;  // of a tile

enum class Padding { zeros, border, reflection };

template <class T>
struct Tap {
  Index offset;
  T weight;
};

// Keys' cubic convolution, with the coefficient that ONNX and PyTorch have.
template <class T>
T cubic_weight(T distance) {
  constexpr T a = -0.75;
  if (distance <= 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a;
}

// kWidth is the number of pixels that a point reads along an axis: 1, 2 or 4.
template <class T, int kWidth>
struct Sampler {
  std::vector<Index> sizes;
  Padding padding;
  bool align_corners;

  // Writes the taps along one axis, without those in the padding of zeros, and returns their count.
  int along(T coordinate, Index size, Tap<T>* taps) const {
    T place = align_corners ? (coordinate + 1) / 2 * (size - 1) : ((coordinate + 1) * size - 1) / 2;
    const Index period = std::max<Index>(2 * (size - align_corners), 1);
    if (padding != Padding::reflection) {
      place = std::clamp<T>(place, -4, size + 3);
    } else if (std::abs(place) > period) {
      place = std::fmod(place, T(period));
    }
    if (std::isnan(place)) {
      *taps = {0, place};
      return 1;
    }
    const T first = kWidth == 1 ? std::nearbyint(place) : std::floor(place) - (kWidth / 2 - 1);
    int count = 0;
    for (int step = 0; step < kWidth; ++step) {
      Index pixel = static_cast<Index>(first) + step;
      if (pixel < 0 || pixel >= size) {
        if (padding == Padding::zeros) continue;
        if (padding == Padding::reflection) {
          pixel = (pixel % period + period) % period;
          if (pixel >= size) pixel = period - pixel - !align_corners;
        }
        pixel = std::clamp<Index>(pixel, 0, size - 1);
      }
      const T distance = std::abs(place - (first + step));
      taps[count++] = {pixel, kWidth == 1   ? 1
                              : kWidth == 2 ? 1 - distance
                                            : cubic_weight(distance)};
    }
    return count;
  }

  // The same for all the axes. The first coordinate belongs to the last axis.
  int at(const T* coordinates, Tap<T>* taps) const {
    int count = 1;
    taps[0] = {0, 1};
    Index stride = 1;
    for (auto size = sizes.rbegin(); size != sizes.rend(); stride *= *size++) {
      std::array<Tap<T>, 4> line;
      const int steps = along(*coordinates++, *size, line.data());
      for (int step = steps - 1; step >= 0; --step) {
        for (int each = 0; each < count; ++each) {
          taps[step * count + each] = {taps[each].offset + line[step].offset * stride,
                                       taps[each].weight * line[step].weight};
        }
      }
      count *= steps;
    }
    return count;
  }
};

// Several channels share the loads of each tap, and their sums do not wait for each other.
template <int kTogether, class T>
void interpolate(const T* pixels, Index plane, const Tap<T>* taps, const int* starts, Index count,
                 T* results, Index points) {
  for (Index point = 0; point < count; ++point) {
    T sums[kTogether] = {};
    for (int tap = starts[point]; tap < starts[point + 1]; ++tap) {
      for (int channel = 0; channel < kTogether; ++channel) {
        sums[channel] += pixels[channel * plane + taps[tap].offset] * taps[tap].weight;
      }
    }
    for (int channel = 0; channel < kTogether; ++channel)
      results[channel * points + point] = sums[channel];
  }
}

template <class T, int kWidth>
KernelPtr kernel_for(const Sampler<T, kWidth>& sampler, Index batch, Index channels, Index points,
                     DType dtype) {
  const Index rank = sampler.sizes.size();
  Index plane = 1, most_taps = 1;
  for (const Index size : sampler.sizes) plane *= size, most_taps *= kWidth;
  const Index groups = ceil_div(channels, kChannels), spans = ceil_div(points, kPoints);
  const Index cost =
      kPoints * most_taps * (std::min(channels, kChannels) + 8) * 4 * kCostPerElement;
  return function_kernel("kernelserve:grid_sample", [=](Arguments& arguments) {
    const T *x = arguments[0].as<T>(), *grid = arguments[1].as<T>();
    T* out = static_cast<T*>(arguments.allocate(0, dtype, batch * channels * points).data);
    parallel_for(batch * groups * spans, cost, [&](Index begin, Index end, int) {
      std::vector<Tap<T>> taps(kPoints * most_taps);
      std::array<int, kPoints + 1> starts{};
      for (Index tile = begin; tile < end; ++tile) {
        const Index image = tile / spans / groups, group = tile / spans % groups;
        const Index first = tile % spans * kPoints, count = std::min(kPoints, points - first);
        for (Index point = 0; point < count; ++point) {
          const T* coordinates = grid + (image * points + first + point) * rank;
          starts[point + 1] = starts[point] + sampler.at(coordinates, &taps[starts[point]]);
        }
        const Index last = std::min(channels, (group + 1) * kChannels);
        for (Index channel = group * kChannels; channel < last;) {
          const T* pixels = x + (image * channels + channel) * plane;
          T* results = out + (image * channels + channel) * points + first;
          const bool has_four = channel + 4 <= last;
          (has_four ? interpolate<4, T> : interpolate<1, T>)(pixels, plane, taps.data(),
                                                             starts.data(), count, results, points);
          channel += has_four ? 4 : 1;
        }
      }
    });
  });
}

}  // namespace

KernelPtr make_grid_sample(const std::vector<Index>& shape, Index points, const std::string& mode,
                           const std::string& padding, bool align_corners, DType dtype) {
  const std::vector<Index> sizes(shape.begin() + 2, shape.end());
  const Padding outside = padding == "zeros"    ? Padding::zeros
                          : padding == "border" ? Padding::border
                                                : Padding::reflection;
  const auto make = [&](auto zero) {
    using T = decltype(zero);
    const auto with = [&](auto sampler) {
      return kernel_for(sampler, shape[0], shape[1], points, dtype);
    };
    if (mode == "nearest") return with(Sampler<T, 1>{sizes, outside, align_corners});
    if (mode == "linear") return with(Sampler<T, 2>{sizes, outside, align_corners});
    return with(Sampler<T, 4>{sizes, outside, align_corners});
  };
  return dtype == DType::float64 ? make(double{}) : make(float{});
}

}  // namespace kernelserve
