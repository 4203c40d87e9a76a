// Greedy non-maximum suppression, for each class of each image.
#include <cmath>
#include <limits>

#include "core/threads.h"
#include "kernels/indexing/selection.h"

namespace kernelserve {
namespace {

constexpr Index kPairCost = 100;        // of comparing two boxes
constexpr Index kCandidateCost = 2000;  // of taking one from the heap

struct Box {
  float left, top, right, bottom;

  static Box of(const float* p, bool centred) {
    if (centred) return {p[0] - p[2] / 2, p[1] - p[3] / 2, p[0] + p[2] / 2, p[1] + p[3] / 2};
    return {std::min(p[1], p[3]), std::min(p[0], p[2]), std::max(p[1], p[3]), std::max(p[0], p[2])};
  }

  float area() const { return (right - left) * (bottom - top); }

  // Whether their intersection over union exceeds the threshold. An empty box overlaps nothing.
  bool overlaps(const Box& other, float threshold) const {
    const float width = std::min(right, other.right) - std::max(left, other.left);
    const float height = std::min(bottom, other.bottom) - std::max(top, other.top);
    if (!(width > 0 && height > 0)) return false;
    const float shared = width * height;
    return shared / (area() + other.area() - shared) > threshold;
  }
};

struct Candidate {
  float score;
  Index index;

  // The heap gives the highest score first, and of equal ones the first box.
  bool operator<(const Candidate& other) const {
    return score != other.score ? score < other.score : index > other.index;
  }
};

class Suppress final : public Kernel {
 public:
  Suppress(Index batch, Index classes, Index count, Index capacity, bool centred)
      : rows_(batch * classes),
        classes_(classes),
        count_(count),
        capacity_(capacity),
        centred_(centred) {}

  const char* run(Arguments& arguments) const override {
    const Index most = std::clamp<Index>(*arguments[2].as<Index>(), 0, capacity_);
    const float iou_threshold = *arguments[3].as<float>();
    if (!(iou_threshold >= 0 && iou_threshold <= 1)) {
      throw InvalidValue("iou_threshold must lie in [0, 1], but is " +
                         std::to_string(iou_threshold));
    }
    auto* out = static_cast<Index*>(arguments.allocate(0, DType::int64, rows_ * capacity_).data);
    const Scratch heaps(count_ * sizeof(Candidate)), boxes(capacity_ * sizeof(Box));
    const Index cost = count_ * (kCandidateCost + std::min(most, kStage) * kPairCost);
    parallel_rows(rows_, cost, [&](Index row, Index end, int worker) {
      for (; row < end; ++row) {
        Candidate* heap = heaps.of<Candidate>(worker);
        Index left =
            collect(arguments[1].as<float>() + row * count_, arguments.floats_or_null(4), heap);
        const float* corners = arguments[0].as<float>() + row / classes_ * count_ * 4;
        Box* kept = boxes.of<Box>(worker);
        Index *chosen = out + row * capacity_, count = 0, steps = 0;
        while (left > 0 && count < most) {
          std::pop_heap(heap, heap + left--);
          const Box box = Box::of(corners + 4 * heap[left].index, centred_);
          const auto hides = [&](const Box& better) { return better.overlaps(box, iou_threshold); };
          if (std::none_of(kept, kept + count, hides)) {
            kept[count] = box;
            chosen[count++] = heap[left].index;
          }
          if ((steps += count + kCandidateCost / kPairCost) > kStage) {
            steps = 0;
            throw_if_cancelled();
          }
        }
        std::fill(chosen + count, chosen + capacity_, -1);
      }
    });
    return "kernelserve:suppress";
  }

  Index scratch_bytes() const override {
    return thread_count() * (count_ * sizeof(Candidate) + capacity_ * sizeof(Box));
  }

 private:
  // Makes a heap of the boxes that pass the threshold, if there is one. NaN is the lowest score.
  Index collect(const float* scores, const float* threshold, Candidate* heap) const {
    Index size = 0;
    in_stages(count_, kStage, [&](Index i, Index end) {
      for (; i < end; ++i) {
        if (threshold && !(scores[i] > *threshold)) continue;
        const float lowest = -std::numeric_limits<float>::infinity();
        heap[size++] = {std::isnan(scores[i]) ? lowest : scores[i], i};
        std::push_heap(heap, heap + size);
      }
    });
    return size;
  }

  Index rows_, classes_, count_, capacity_;
  bool centred_;
};

}  // namespace

KernelPtr make_suppress(Index batch, Index classes, Index count, Index capacity, bool centred) {
  return std::make_shared<Suppress>(batch, classes, count, capacity, centred);
}

}  // namespace kernelserve
