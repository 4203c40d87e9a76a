// The best k of each row, in linear time. Elements are compared as integers, whatever their dtype.
#include <limits>
#include <utility>

#include "kernels/indexing/indexing.h"
#include "kernels/indexing/moving.h"

namespace kernelserve {
namespace {

struct Candidate {
  std::uint64_t key;
  Index index;

  // Better ones come first.
  bool operator<(const Candidate& other) const {
    return key != other.key ? key > other.key : index < other.index;
  }
};

// Compares candidates, and now and then lets the plan pause or stop in the middle of a long sort.
struct PausingLess {
  Index* comparisons;

  bool operator()(const Candidate& a, const Candidate& b) const {
    if (++*comparisons % kStage == 0) throw_if_cancelled();
    return a < b;
  }
};

// Turns an element's bits into a key that is higher for a larger element.
template <class Bits>
class Order {
 public:
  explicit Order(DType dtype) : dtype_(dtype), infinity_(infinity_of(dtype)) {}

  Bits operator()(Bits bits) const {
    if (dtype_ == DType::boolean) return bits != 0;
    if (!infinity_) return dtype_ == DType::uint8 ? bits : bits ^ kSign;
    // Both zeros get one key, and so does every NaN. A branch on the sign would be mispredicted.
    const Bits size = bits & ~kSign, negative = 0 - bits / kSign;
    return size > infinity_ ? kHighest : kSign + ((size ^ negative) - negative);
  }

 private:
  static constexpr Bits kHighest = std::numeric_limits<Bits>::max(), kSign = kHighest / 2 + 1;

  static std::uint64_t infinity_of(DType dtype) {
    switch (dtype) {
      case DType::float16:
        return 0x7c00;
      case DType::bfloat16:
        return 0x7f80;
      case DType::float32:
        return 0x7f800000;
      case DType::float64:
        return 0x7ff0000000000000;
      default:
        return 0;
    }
  }

  DType dtype_;
  Bits infinity_;  // 0 for integers
};

class TopK final : public Kernel {
 public:
  TopK(Index outer, Index size, Index inner, Index k, bool largest, DType dtype)
      : rows_(outer * inner),
        size_(size),
        inner_(inner),
        k_(k),
        capacity_(std::min(size, 2 * k + 8)),
        largest_(largest),
        dtype_(dtype) {}

  const char* run(Arguments& arguments) const override {
    with_bits(dtype_, [&](auto bits) { run_as<decltype(bits)>(arguments); });
    return "kernelserve:top_k";
  }

  Index scratch_bytes() const override { return thread_count() * capacity_ * sizeof(Candidate); }

 private:
  template <class Bits>
  void run_as(Arguments& arguments) const {
    auto* values = static_cast<Bits*>(arguments.allocate(0, dtype_, rows_ * k_).data);
    auto* indices = static_cast<Index*>(arguments.allocate(1, DType::int64, rows_ * k_).data);
    const Scratch scratches(capacity_ * sizeof(Candidate));
    const Index cost = (4 * size_ + 128 * capacity_) * kCostPerElement;
    parallel_rows(rows_, cost, [&](Index begin, Index end, int worker) {
      Candidate* best = scratches.of<Candidate>(worker);
      for (Index row = begin; row < end; ++row) {
        const Index outer = row / inner_, inner = row % inner_;
        const Bits* x = arguments[0].as<Bits>() + outer * size_ * inner_ + inner;
        if (Index comparisons = 0; cost > kLongestRangeCost) {
          select(x, best, PausingLess{&comparisons});
        } else {
          select(x, best, std::less<Candidate>());
        }
        in_stages(k_, kStage, [&](Index place, Index last) {
          for (; place < last; ++place) {
            const Index at = (outer * k_ + place) * inner_ + inner;
            if (values) values[at] = x[best[place].index * inner_];
            if (indices) indices[at] = best[place].index;
          }
        });
      }
    });
  }

  // Collects what beats the k-th best known, and keeps only the best k whenever it is full.
  template <class Bits, class Less>
  void select(const Bits* x, Candidate* best, Less less) const {
    const Order<Bits> order(dtype_);
    const Bits flip = largest_ ? 0 : std::numeric_limits<Bits>::max();
    const auto key_at = [=, stride = inner_](Index i) -> Bits {
      return order(x[i * stride]) ^ flip;
    };
    in_stages(capacity_, kStage, [&](Index i, Index end) {
      for (; i < end; ++i) best[i] = {key_at(i), i};
    });
    // Returns the key to beat.
    const auto keep_best = [&](Index count) {
      std::nth_element(best, best + k_ - 1, best + count, less);
      return static_cast<Bits>(best[k_ - 1].key);
    };
    Bits bar = keep_best(capacity_);
    Index held = k_;
    in_stages(size_ - capacity_, kStage, [&, capacity = capacity_](Index begin, Index end) {
      for (Index i = capacity + begin; i < capacity + end; ++i) {
        const Bits key = key_at(i);
        if (key <= bar) continue;
        best[held++] = {key, i};
        if (held == capacity) bar = keep_best(std::exchange(held, k_));
      }
    });
    if (held > k_) keep_best(held);
    std::sort(best, best + k_, less);
  }

  Index rows_, size_, inner_, k_, capacity_;
  bool largest_;
  DType dtype_;
};

}  // namespace

KernelPtr make_top_k(Index outer, Index size, Index inner, Index k, bool largest, DType dtype) {
  return std::make_shared<TopK>(outer, size, inner, k, largest, dtype);
}

}  // namespace kernelserve
