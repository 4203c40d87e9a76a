// The team of threads that kernels share. Whoever runs a plan leads it, as worker 0.
//
// Unlike an OpenMP region, a loop never waits for a thread to wake: the leader starts at once and
// takes over the share of any worker that is late.
#pragma once

#include <algorithm>

#include "core/cancellation.h"
#include "core/memory.h"

namespace kernelserve {

// Starts the workers. Call it once, before any plan is built.
void set_thread_count(int count);
int thread_count();

// Makes this thread the leader until dropped; there is one at a time.
class TeamLock {
 public:
  TeamLock();
  ~TeamLock();

 private:
  unsigned float_mode_;
};

// For the leader. Until this is next called, loops throw Cancelled once `cancellation` is
// requested. With null, they run to their end.
void watch(const Cancellation* cancellation);
void throw_if_cancelled();

// Costs are in floating-point operations of a product, about 100 to the nanosecond.
constexpr Index kCostPerElement = 16;  // of one pass over memory
// Sharing a loop costs about a microsecond, which work of less than 4 µs does not win back.
constexpr Index kLeastSharedCost = 400'000;
// Ranges of this cost are long enough to hide claiming one, and short enough to balance the end.
constexpr Index kRangeCost = 200'000;
// No range is longer than this, about 10 ms, so that a cancellation is soon noticed.
constexpr Index kLongestRangeCost = 1'000'000'000;

void run_tasks(Index count, void (*task)(const void* closure, Index index, int worker),
               const void* closure);

// Calls body(begin, end, worker) on ranges that cover [0, count).
// A worker gets the same ranges each time if it is punctual, and so finds their data in its cache.
template <class Body>
void parallel_for(Index count, Index cost_each, const Body& body) {
  if (count <= 0) return;
  throw_if_cancelled();
  cost_each = std::max<Index>(cost_each, 1);
  const Index fewest_ranges = ceil_div(count, ceil_div(kLongestRangeCost, cost_each));
  if ((thread_count() == 1 && fewest_ranges == 1) ||
      count <= std::max<Index>(kLeastSharedCost / cost_each, 1)) {
    body(0, count, 0);
    return;
  }
  const Index ranges_each = ceil_div(count, ceil_div(kRangeCost, cost_each) * thread_count());
  const Index balanced = std::min<Index>(ranges_each, 32) * thread_count();
  const Index ranges = std::min(count, std::max(balanced, fewest_ranges));
  const auto range = [&](Index index, int worker) {
    body(ceil_div(index * count, ranges), ceil_div((index + 1) * count, ranges), worker);
  };
  run_tasks(
      ranges,
      [](const void* closure, Index index, int worker) {
        (*static_cast<decltype(range)*>(closure))(index, worker);
      },
      &range);
}

// Calls body(begin, size) on pieces of a flat array that start on cache lines.
template <class Body>
void parallel_spans(Index count, const Body& body) {
  parallel_for(ceil_div(count, kCacheLine), kCacheLine * kCostPerElement,
               [&](Index begin, Index end, int) {
                 body(begin * kCacheLine, std::min(count, end * kCacheLine) - begin * kCacheLine);
               });
}

// The same amount of working memory for each worker.
class Scratch {
 public:
  explicit Scratch(Index bytes_each)
      : stride_(round_up(bytes_each, kCacheLine)), block_(stride_ * thread_count()) {}

  template <class T = char>
  T* of(int worker) const {
    return reinterpret_cast<T*>(block_.data() + worker * stride_);
  }

 private:
  Index stride_;
  Block block_;
};

}  // namespace kernelserve
