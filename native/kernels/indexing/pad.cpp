// Padding, in one pass over the result. A row is the last padded axis and all that follows it.
#include "kernels/function_kernel.h"
#include "kernels/indexing/indexing.h"
#include "kernels/indexing/moving.h"

namespace kernelserve {
namespace {

constexpr Index kOutside = -1;

// Along one axis, `kept` elements of x from `first` on lie in the result from `start` on.
struct Axis {
  Axis(Index x_size, Index before, Index after, Index x_stride)
      : size(x_size + before + after),
        first(std::max<Index>(-before, 0)),
        kept(std::max<Index>(x_size - first + std::min<Index>(after, 0), 0)),
        start(std::clamp<Index>(before, 0, size)),
        stride(x_stride) {}

  // The offset in x of a position in the result, or kOutside if it holds the constant.
  Index source(Index position, PadMode mode) const {
    Index at = position - start;
    if (at < 0 || at >= kept) {
      if (mode == PadMode::constant) return kOutside;
      if (mode == PadMode::circular) {
        at = (at % kept + kept) % kept;
      } else if (mode == PadMode::reflect && kept > 1) {
        at = kept - 1 - std::abs(std::abs(at) % (2 * kept - 2) - (kept - 1));
      } else {
        at = std::clamp<Index>(at, 0, kept - 1);
      }
    }
    return (first + at) * stride;
  }

  Index size, first, kept, start, stride;
};

class Padder {
 public:
  Padder(const Shape& shape, const Shape& before, const Shape& after, PadMode mode) : mode_(mode) {
    Index stride = 1;
    for (auto axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
      if (axes_.empty() && before[axis] == 0 && after[axis] == 0) continue;
      axes_.emplace_back(shape[axis], before[axis], after[axis], stride);
      if (axes_.size() > 1) rows_ *= axes_.back().size;
    }
    width_ = axes_[0].size * axes_[0].stride;
  }

  Index count() const { return rows_ * width_; }

  template <class T>
  void pad(const T* x, T value, T* out) const {
    const Index cost = kCostPerElement + 64 * kCostPerElement / width_;
    parallel_row_parts(rows_, width_, cost, [&](Index row, Index begin, Index end) {
      T* to = out + row * width_;
      const Index from = row_source(row);
      if (from == kOutside) return std::fill(to + begin, to + end, value);

      const Axis& axis = axes_[0];
      const Index inner = axis.stride, low = axis.start * inner, high = low + axis.kept * inner;
      for (Index at = begin, stop; at < end; at = stop) {
        const bool is_inside = low <= at && at < high;
        stop = std::min(is_inside ? high : at < low ? low : end, end);
        if (is_inside) {
          std::copy_n(x + from + axis.first * inner + (at - low), stop - at, to + at);
        } else if (mode_ == PadMode::constant) {
          std::fill(to + at, to + stop, value);
        } else if (inner == 1) {
          for (; at < stop; ++at) to[at] = x[from + axis.source(at, mode_)];
        } else {
          stop = std::min((at / inner + 1) * inner, end);
          std::copy_n(x + from + axis.source(at / inner, mode_) + at % inner, stop - at, to + at);
        }
      }
    });
  }

 private:
  Index row_source(Index row) const {
    Index offset = 0;
    for (auto axis = axes_.begin() + 1; axis != axes_.end(); row /= axis++->size) {
      const Index along = axis->source(row % axis->size, mode_);
      if (along == kOutside) return kOutside;
      offset += along;
    }
    return offset;
  }

  PadMode mode_;
  std::vector<Axis> axes_;  // from the last padded one to the first
  Index rows_ = 1, width_;
};

}  // namespace

KernelPtr make_pad(const Shape& shape, const Shape& before, const Shape& after, PadMode mode,
                   DType dtype) {
  const Padder padder(shape, before, after, mode);
  return function_kernel("kernelserve:pad", [=](Arguments& arguments) {
    const Target out = arguments.allocate(0, dtype, padder.count());
    with_bits(dtype, [&](auto bits) {
      using T = decltype(bits);
      padder.pad(arguments[0].as<T>(), arguments.has(1) ? *arguments[1].as<T>() : T{},
                 static_cast<T*>(out.data));
    });
  });
}

}  // namespace kernelserve
