// Updates to the rows of a copy, made in their order whatever the threads.
#include <type_traits>

#include "kernels/indexing/indexing.h"
#include "kernels/indexing/moving.h"

namespace kernelserve {
namespace {

// A type in which T's arithmetic may overflow, and one in which a sum of Ts cannot.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
template <class T>
using Total = std::conditional_t<std::is_integral_v<T>, __int128_t, long double>;

class Scatter final : public Kernel {
 public:
  Scatter(Index height, Index width, DType dtype, Combine combine)
      : height_(height), width_(width), dtype_(dtype), combine_(combine) {}

  const char* run(Arguments& arguments) const override {
    void* out = arguments.allocate(0, dtype_, height_ * width_).data;
    if (combine_ == Combine::none) {
      with_bits(dtype_, [&](auto bits) {
        using T = decltype(bits);
        update<T>(arguments, static_cast<T*>(out), [](T, T latest) { return latest; });
      });
    } else {
      reduce(arguments, out);
    }
    return "kernelserve:scatter";
  }

  Index scratch_bytes() const override {
    return combine_ == Combine::mean ? height_ * (width_ * sizeof(__int128_t) + sizeof(Index)) : 0;
  }

 private:
  void reduce(const Arguments& arguments, void* out) const {
    switch (dtype_) {
      case DType::float32:
        return reduce_as(arguments, static_cast<float*>(out));
      case DType::float64:
        return reduce_as(arguments, static_cast<double*>(out));
      case DType::int8:
        return reduce_as(arguments, static_cast<std::int8_t*>(out));
      case DType::uint8:
        return reduce_as(arguments, static_cast<std::uint8_t*>(out));
      case DType::int32:
        return reduce_as(arguments, static_cast<std::int32_t*>(out));
      case DType::int64:
        return reduce_as(arguments, static_cast<std::int64_t*>(out));
      default:
        throw std::logic_error("halves and bools must be widened before they are combined");
    }
  }

  template <class T>
  void reduce_as(const Arguments& arguments, T* out) const {
    const auto by = [&](auto merge) { update<T>(arguments, out, merge); };
    switch (combine_) {
      case Combine::add:
        return by([](Wrapping<T> a, Wrapping<T> b) { return static_cast<T>(a + b); });
      case Combine::mul:
        return by([](Wrapping<T> a, Wrapping<T> b) { return static_cast<T>(a * b); });
      case Combine::max:
        return by([](T a, T b) { return a > b || a != a ? a : b; });
      case Combine::min:
        return by([](T a, T b) { return a < b || a != a ? a : b; });
      default:
        return average(arguments, out);
    }
  }

  template <class T>
  void average(const Arguments& arguments, T* out) const {
    const Block totals(height_ * width_ * sizeof(Total<T>));
    update<T>(arguments, totals.data<Total<T>>(), [](Total<T> a, T b) { return a + b; });
    std::vector<Index> counts(height_, 1);
    const Buffer& rows = arguments[1];
    std::for_each_n(rows.as<Index>(), rows.count<Index>(), [&](Index row) { ++counts[row]; });

    parallel_row_parts(height_, width_, 16 * kCostPerElement,
                       [&](Index row, Index begin, Index end) {
                         for (Index at = row * width_ + begin; at < row * width_ + end; ++at) {
                           Total<T> total = totals.data<Total<T>>()[at];
                           if (std::is_integral_v<T> && total < 0)
                             total -= counts[row] - 1;  // to round down
                           out[at] = static_cast<T>(total / counts[row]);
                         }
                       });
  }

  // Workers share the columns and never the updates, which keeps their order.
  template <class T, class Out, class Merge>
  void update(const Arguments& arguments, Out* out, const Merge& merge) const {
    constexpr Index kColumns = 256, kRoundElements = 1 << 18;
    const T *x = arguments[0].as<T>(), *updates = arguments[2].as<T>();
    const Index *rows = arguments[1].as<Index>(), count = arguments[1].count<Index>();
    parallel_spans(height_ * width_,
                   [=](Index at, Index size) { std::copy_n(x + at, size, out + at); });

    const Index width = width_, columns = std::min(width, kColumns);
    for (Index first = 0, last; first < count; first = last) {
      last = std::min(count, first + kRoundElements / columns);
      parallel_for(ceil_div(width, columns), (last - first) * columns * kCostPerElement,
                   [=](Index begin, Index end, int) {
                     const Index at = begin * columns, size = std::min(width, end * columns) - at;
                     for (Index each = first; each < last; ++each) {
                       Out* to = out + rows[each] * width + at;
                       std::transform(to, to + size, updates + each * width + at, to, merge);
                     }
                   });
    }
  }

  Index height_, width_;
  DType dtype_;
  Combine combine_;
};

}  // namespace

KernelPtr make_scatter(Index height, Index width, DType dtype, Combine combine) {
  return std::make_shared<Scatter>(height, width, dtype, combine);
}

}  // namespace kernelserve
