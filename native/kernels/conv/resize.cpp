// Resizing along one axis, or two that are neighbours. oneDNN's resampling has one way to place its
// samples, and no cubic.
#include <cmath>
#include <cstring>
#include <utility>

#include "core/threads.h"
#include "kernels/conv/windows.h"

namespace kernelserve {
namespace {

constexpr Index kMostTaps = 4;

// Keys' cubic convolution kernel, at a distance of at most 2.
double cubic(double distance, double a) {
  return distance <= 1 ? ((a + 2) * distance - (a + 3)) * distance * distance + 1
                       : a * (((distance - 5) * distance + 8) * distance - 4);
}

// The table of one axis, for one run.
class Samples {
 public:
  explicit Samples(const ResizedAxis& axis)
      : size_(axis.size),
        out_(axis.out),
        sampling_(axis.sampling),
        positions_(bytes(axis) / 2),
        weights_(bytes(axis) / 2) {
    parallel_for(out_, 1000, [&](Index begin, Index end, int) {
      for (Index at = begin; at < end; ++at) {
        place(at, positions_.data<std::int32_t>() + at, weights_.data<float>() + at);
      }
    });
  }

  static Index bytes(const ResizedAxis& axis) {
    return axis.sampling.taps * axis.out * (sizeof(std::int32_t) + sizeof(float));
  }
  Interpolation table() const {
    return {sampling_.taps, out_, positions_.data<std::int32_t>(), weights_.data<float>()};
  }

  // [size, inner] -> [outputs, inner]
  void take(Source x, Index inner, Range outputs, Target out) const {
    const Index bytes = item_size(x.dtype);
    if (bytes == sizeof(float)) {
      microkernels().windows->interpolate(static_cast<const float*>(x.data), size_, inner, table(),
                                          outputs, static_cast<float*>(out.data));
      return;
    }
    for (Index at = outputs.begin; at < outputs.end; ++at, out = out + inner) {
      std::memcpy(out.data, (x + positions_.data<std::int32_t>()[at] * inner).data, inner * bytes);
    }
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

  Index size_, out_;
  Sampling sampling_;
  Block positions_, weights_;
};

// Calls body(index, range) for the parts of [begin, end) that lie within each run of `period`.
template <class Body>
void for_each_run(Index begin, Index end, Index period, const Body& body) {
  for (Index run = begin / period; run * period < end; ++run) {
    body(run,
         Range{std::max<Index>(begin - run * period, 0), std::min(end - run * period, period)});
  }
}

class ResizeLines final : public Kernel {
 public:
  ResizeLines(Index outer, const ResizedAxis& axis, Index inner, DType dtype)
      : outer_(outer), inner_(inner), axis_(axis), dtype_(dtype) {}

  const char* run(Arguments& arguments) const override {
    const Samples samples(axis_);
    const Source x = arguments[0].source(dtype_);
    const Target out = arguments.allocate(0, dtype_, outer_ * axis_.out * inner_);
    parallel_for(outer_ * axis_.out, 2 * inner_ * kCostPerElement,
                 [&](Index begin, Index end, int) {
                   for_each_run(begin, end, axis_.out, [&](Index line, Range outputs) {
                     samples.take(x + line * axis_.size * inner_, inner_, outputs,
                                  out + (line * axis_.out + outputs.begin) * inner_);
                   });
                 });
    return "kernelserve:resize";
  }

  Index scratch_bytes() const override { return Samples::bytes(axis_); }

 private:
  Index outer_, inner_;
  ResizedAxis axis_;
  DType dtype_;
};

// Resizes the columns and then the rows, with only the last few rows between them, in the cache.
class ResizePlanes final : public Kernel {
 public:
  ResizePlanes(Index outer, const ResizedAxis& rows, const ResizedAxis& columns, Index inner,
               DType dtype)
      : outer_(outer),
        inner_(inner),
        span_(std::clamp<Index>(kSpanFloats / inner, 1, columns.out)),
        rows_(rows),
        columns_(columns),
        dtype_(dtype) {}

  const char* run(Arguments& arguments) const override {
    const Samples rows(rows_), columns(columns_);
    const Source x = arguments[0].source(dtype_);
    const Index line = columns_.out * inner_, spans = ceil_div(columns_.out, span_);
    const Target out = arguments.allocate(0, dtype_, outer_ * rows_.out * line);
    const Scratch rings(ring_bytes());
    parallel_for(outer_ * spans * rows_.out, 2 * span_ * inner_ * kCostPerElement,
                 [&](Index begin, Index end, int worker) {
                   for_each_run(begin, end, rows_.out, [&](Index part, Range outputs) {
                     const Index plane = part / spans, first = part % spans * span_;
                     const Strip strip{x + plane * rows_.size * columns_.size * inner_,
                                       outputs,
                                       {first, std::min(first + span_, columns_.out)},
                                       out + (plane * rows_.out * line + first * inner_)};
                     if (rows_.sampling.taps == 1) return repeat(strip, rows.table(), columns);
                     blend(strip, rows.table(), columns, rings.of<float>(worker));
                   });
                 });
    return "kernelserve:resize";
  }

  Index scratch_bytes() const override {
    return Samples::bytes(rows_) + Samples::bytes(columns_) + thread_count() * ring_bytes();
  }

 private:
  static constexpr Index kSpanFloats = 4096;

  // Part of a plane of the output. `out` is where its columns start in the plane's first row.
  struct Strip {
    Source plane;
    Range rows, columns;
    Target out;
  };

  Index ring_bytes() const {
    return rows_.sampling.taps > 1 ? rows_.sampling.taps * span_ * inner_ * sizeof(float) : 0;
  }
  Source input_row(const Strip& strip, Index row) const {
    return strip.plane + row * columns_.size * inner_;
  }
  Target output_row(const Strip& strip, Index row) const {
    return strip.out + row * columns_.out * inner_;
  }

  void repeat(const Strip& strip, const Interpolation& rows, const Samples& columns) const {
    for (Index row = strip.rows.begin; row < strip.rows.end; ++row) {
      const Target out = output_row(strip, row);
      if (row > strip.rows.begin && rows.positions[row] == rows.positions[row - 1]) {
        std::memcpy(out.data, output_row(strip, row - 1).data,
                    strip.columns.size() * inner_ * item_size(dtype_));
      } else {
        columns.take(input_row(strip, rows.positions[row]), inner_, strip.columns, out);
      }
    }
  }

  // An output's taps are neighbouring rows, so each has a place of its own in the ring.
  void blend(const Strip& strip, const Interpolation& rows, const Samples& columns,
             float* ring) const {
    const Index count = strip.columns.size() * inner_;
    Index held[kMostTaps] = {-1, -1, -1, -1};
    for (Index row = strip.rows.begin; row < strip.rows.end; ++row) {
      std::int32_t places[kMostTaps];
      float weights[kMostTaps];
      for (Index tap = 0; tap < rows.taps; ++tap) {
        const std::int32_t source = rows.positions[tap * rows.count + row];
        const std::int32_t place = places[tap] = source & (rows.taps - 1);
        weights[tap] = rows.weights[tap * rows.count + row];
        if (std::exchange(held[place], source) == source) continue;
        columns.take(input_row(strip, source), inner_, strip.columns, floats(ring + place * count));
      }
      microkernels().windows->interpolate(ring, rows.taps, count, {rows.taps, 1, places, weights},
                                          {0, 1}, static_cast<float*>(output_row(strip, row).data));
    }
  }

  Index outer_, inner_, span_;
  ResizedAxis rows_, columns_;
  DType dtype_;
};

}  // namespace

KernelPtr make_resize(Index outer, const std::vector<ResizedAxis>& axes, Index inner, DType dtype) {
  if (axes.size() == 1) return std::make_shared<ResizeLines>(outer, axes[0], inner, dtype);
  return std::make_shared<ResizePlanes>(outer, axes.at(0), axes.at(1), inner, dtype);
}

}  // namespace kernelserve
