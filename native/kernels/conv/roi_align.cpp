// Bilinear weights are separable, so a box needs only a list of pixels and weights for each axis.
// Samples outside the image are never visited, so a huge box costs no more than the image does.
#include <cmath>
#include <limits>

#include "core/threads.h"
#include "kernels/conv/sampling.h"

namespace kernelserve {
namespace {

struct Pooling {
  Index samples;
  float scale;
  bool half_pixel, maximum;
};

// What the bins of one box read along one axis.
template <class T>
class Bins {
 public:
  struct Tap {
    Index pixel;
    T weight;
  };
  struct Bin {
    std::size_t begin, end;  // among the taps
    bool overhangs;          // some of its samples are outside the image, and count as zeros
  };
  std::vector<Tap> taps;
  std::vector<Bin> bins;

  // False if the box is not finite.
  bool place(T low, T high, Index count, Index size, const Pooling& pooling) {
    const T shift = pooling.half_pixel ? 0.5 : 0, start = low * pooling.scale - shift;
    const T extent = high * pooling.scale - shift - start;
    if (!std::isfinite(extent)) return false;
    const T width = (pooling.half_pixel ? extent : std::max<T>(extent, 1)) / count;
    const double samples = pooling.samples > 0 ? pooling.samples : std::ceil(width);
    taps.clear();
    bins.clear();
    for (Index bin = 0; bin < count; ++bin) {
      const double origin = start + bin * double{width};
      double first = 0, visits = samples;
      if (pooling.samples == 0 && width > 1) {  // then they are over half a pixel apart
        first = std::clamp(std::floor((-1 - origin) * samples / width) - 1, 0.0, samples);
        visits = origin > size ? 0 : std::min(samples - first, 2.0 * size + 8);
      }
      bins.push_back({taps.size(), taps.size(), visits < samples || samples < 1});
      for (double visit = 0; visit < visits; ++visit) {
        const auto at = static_cast<T>(origin + (first + visit + 0.5) * (width / samples));
        sample(at, size, pooling.maximum, pooling.maximum ? 1 : 1 / samples);
      }
      bins.back().end = taps.size();
    }
    return true;
  }

 private:
  void sample(T at, Index size, bool maximum, T share) {
    if (!(-1 <= at && at <= size)) return void(bins.back().overhangs = true);
    const double inside = std::clamp<double>(at, 0, size - 1);
    const auto pixel = static_cast<Index>(inside);
    const auto fraction = static_cast<T>(inside - pixel);
    add({pixel, (1 - fraction) * share}, maximum);
    add({std::min(pixel + 1, size - 1), fraction * share}, maximum);
  }

  // A mean reads a pixel once, however many of a bin's samples touch it.
  void add(Tap tap, bool maximum) {
    const std::size_t known =
        maximum ? 0 : std::min<std::size_t>(taps.size() - bins.back().begin, 2);
    for (auto other = taps.end() - known; other != taps.end(); ++other) {
      if (other->pixel == tap.pixel) return void(other->weight += tap.weight);
    }
    taps.push_back(tap);
  }
};

// As ONNX defines it, the maximum is over the weighted pixels, and not over the samples.
template <bool kMaximum, class T>
void pool(const T* pixels, Index width, const Bins<T>& down, const Bins<T>& across, T* out) {
  Index since_pause = 0;
  for (const auto& row : down.bins) {
    for (std::size_t at = 0; at < across.bins.size(); ++at) {
      const bool has_zeros = row.overhangs || across.bins[at].overhangs;
      out[at] = kMaximum && !has_zeros ? -std::numeric_limits<T>::infinity() : 0;
    }
    for (std::size_t y = row.begin; y < row.end; ++y) {
      const T *line = pixels + down.taps[y].pixel * width, weight = down.taps[y].weight;
      for (std::size_t at = 0; at < across.bins.size(); ++at) {
        T result = out[at];
        for (std::size_t x = across.bins[at].begin; x < across.bins[at].end; ++x) {
          const T value = weight * across.taps[x].weight * line[across.taps[x].pixel];
          result = !kMaximum ? result + value : value > result || value != value ? value : result;
        }
        out[at] = result;
      }
      since_pause += across.taps.size() + across.bins.size();
      if (since_pause > kStage) since_pause = 0, throw_if_cancelled();
    }
    out += across.bins.size();
  }
}

template <class T>
class RoiAlign final : public Kernel {
 public:
  RoiAlign(const std::vector<Index>& shape, const std::vector<Index>& bins, const Pooling& pooling,
           DType dtype)
      : channels_(shape.at(1)),
        height_(shape.at(2)),
        width_(shape.at(3)),
        rows_(bins.at(0)),
        columns_(bins.at(1)),
        pooling_(pooling),
        dtype_(dtype) {}

  const char* run(Arguments& arguments) const override {
    const T *x = arguments[0].as<T>(), *boxes = arguments[1].as<T>();
    const Index *images = arguments[2].as<Index>(), area = rows_ * columns_;
    const Index planes = arguments[2].count<Index>() * channels_;
    T* out = static_cast<T*>(arguments.allocate(0, dtype_, planes * area).data);
    const Index cost = most_taps(rows_, height_) * most_taps(columns_, width_) * kCostPerElement;
    parallel_rows(planes, cost, [&](Index begin, Index end, int) {
      Bins<T> down, across;
      bool is_finite = false;
      for (Index plane = begin; plane < end; ++plane) {
        const Index box = plane / channels_, channel = plane % channels_;
        if (plane == begin || channel == 0) {
          const T* corners = boxes + 4 * box;
          is_finite = across.place(corners[0], corners[2], columns_, width_, pooling_) &&
                      down.place(corners[1], corners[3], rows_, height_, pooling_);
        }
        const T* pixels = x + (images[box] * channels_ + channel) * height_ * width_;
        if (!is_finite) {
          std::fill_n(out + plane * area, area, std::numeric_limits<T>::quiet_NaN());
        } else if (pooling_.maximum) {
          pool<true>(pixels, width_, down, across, out + plane * area);
        } else {
          pool<false>(pixels, width_, down, across, out + plane * area);
        }
      }
    });
    return "kernelserve:roi_align";
  }

  // A vector may have twice the room that it needs, and there are fewer bins than taps.
  Index scratch_bytes() const override {
    const Index taps = most_taps(rows_, height_) + most_taps(columns_, width_);
    return 4 * taps * sizeof(typename Bins<T>::Tap) * thread_count();
  }

 private:
  Index most_taps(Index bins, Index size) const {
    return 2 * (pooling_.samples > 0 ? bins * pooling_.samples : bins + 2 * (size + 1));
  }

  Index channels_, height_, width_, rows_, columns_;
  Pooling pooling_;
  DType dtype_;
};

}  // namespace

KernelPtr make_roi_align(const std::vector<Index>& shape, const std::vector<Index>& bins,
                         Index samples, float scale, bool half_pixel, bool maximum, DType dtype) {
  const Pooling pooling{samples, scale, half_pixel, maximum};
  if (dtype == DType::float64)
    return std::make_shared<RoiAlign<double>>(shape, bins, pooling, dtype);
  return std::make_shared<RoiAlign<float>>(shape, bins, pooling, dtype);
}

}  // namespace kernelserve
