// Counts and finds the true elements of a mask.
#include "core/threads.h"
#include "kernels/indexing/selection.h"

namespace kernelserve {
namespace {

class CountTrue final : public Kernel {
 public:
  explicit CountTrue(Index size) : size_(size) {}

  const char* run(Arguments& arguments) const override {
    const char* mask = arguments[0].data;
    Index count = 0;
    in_stages(size_, kStage, [&](Index begin, Index end) {
      count += (end - begin) - std::count(mask + begin, mask + end, 0);
    });
    *static_cast<Index*>(arguments.allocate(0, DType::int64, 1).data) = count;
    return "kernelserve:count_true";
  }

 private:
  Index size_;
};

class NonZero final : public Kernel {
 public:
  NonZero(const Shape& shape, Index count) : shape_(shape), count_(count) {}

  const char* run(Arguments& arguments) const override {
    const Index rank = shape_.size();
    auto* out = static_cast<Index*>(arguments.allocate(0, DType::int64, rank * count_).data);
    const char* mask = arguments[0].data;
    Index found = 0;
    in_stages(arguments[0].bytes, kStage, [&](Index at, Index end) {
      for (; at < end && found < count_; ++at) {
        if (!mask[at]) continue;
        Index rest = at;
        for (Index axis = rank - 1; axis > 0; rest /= shape_[axis--]) {
          out[axis * count_ + found] = rest % shape_[axis];
        }
        out[found++] = rest;
      }
    });
    if (found < count_) throw InvalidValue("the mask has fewer true elements than were counted");
    return "kernelserve:nonzero";
  }

 private:
  Shape shape_;
  Index count_;
};

}  // namespace

KernelPtr make_count_true(Index size) { return std::make_shared<CountTrue>(size); }

KernelPtr make_nonzero(const Shape& shape, Index count) {
  return std::make_shared<NonZero>(shape, count);
}

}  // namespace kernelserve
