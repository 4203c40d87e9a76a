// Parallel loops, which the threads of a lane share. core/lanes.h says which threads those are.
//
// Between two ranges of a loop a plan may be preempted, while others run on the same threads. A
// loop that starts inside another one runs on that thread alone.
#pragma once

#include <algorithm>

#include "core/cancellation.h"
#include "core/memory.h"

namespace kernelserve {

// The most workers that a loop can have.
int thread_count();
// The workers that a loop would have now, and which of them this thread is.
int available_workers();
int own_worker();

// While a Watch lives, this thread's loops throw Cancelled once `cancellation` is requested. With
// null, they run to their end.
class Watch {
 public:
  explicit Watch(const Cancellation* cancellation);
  ~Watch();

 private:
  const Cancellation* previous_;
};

// Outside a loop's body, the plan may also pause here.
void throw_if_cancelled();

// Costs are in floating-point operations of a GEMM, about 100 to the nanosecond.
constexpr Index kCostPerElement = 16;  // of one pass over memory
// Sharing a loop costs about a microsecond, which work of less than 4 µs does not win back.
constexpr Index kLeastSharedCost = 400'000;
// Ranges of this cost are long enough to hide claiming one, and short enough to balance the end.
constexpr Index kRangeCost = 200'000;
// No range is longer than this, about 10 ms, so that a plan soon stops or pauses.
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
  const int workers = available_workers();
  if ((workers == 1 && fewest_ranges == 1) ||
      count <= std::max<Index>(kLeastSharedCost / cost_each, 1)) {
    body(0, count, own_worker());
    return;
  }
  const Index ranges_each = ceil_div(count, ceil_div(kRangeCost, cost_each) * workers);
  const Index balanced = std::min<Index>(ranges_each, 32) * workers;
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

// As parallel_for, for items that cannot be split and may each outlast a range. Only the leader
// can pause, so it takes such items alone. The body must go through each in_stages.
template <class Body>
void parallel_rows(Index count, Index cost_each, const Body& body) {
  if (cost_each <= kLongestRangeCost) return parallel_for(count, cost_each, body);
  for (Index row = 0; row < count; ++row) {
    throw_if_cancelled();
    body(row, row + 1, own_worker());
  }
}

// Calls body(begin, end) on ranges that cover [0, count), in order and on this thread. Between two
// of them the plan may pause or stop.
template <class Body>
void in_stages(Index count, Index stage, const Body& body) {
  for (Index begin = 0; begin < count; begin += stage) {
    if (begin > 0) throw_if_cancelled();
    body(begin, std::min(count, begin + stage));
  }
}
// The elements of a stage, which take a millisecond or so.
constexpr Index kStage = 1 << 18;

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
