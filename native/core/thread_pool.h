// The thread pool of one lane. Whoever runs a plan leads it, as worker 0. Any thread may lead a
// free pool, which is what lets the event loop run a threaded plan.
//
// It takes the place of OpenMP, so OMP_* and GOMP_* variables do not matter. An OpenMP region waits
// for every thread to wake, and a server's threads are asleep between requests: on two virtual CPUs
// of an AMD EPYC, an empty two-thread region after a 400 µs pause took 41 µs at the median and
// 242 µs at p90. Our leader starts at once, and takes over the share of any worker that is late.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <vector>

#include "core/affinity.h"
#include "core/cancellation.h"
#include "core/memory.h"

namespace kernelserve {

// Subnormal numbers can slow an LSTM twentyfold. Returns the mode to restore.
unsigned flush_subnormals();
void restore_float_mode(unsigned mode);

struct Loop {
  void (*task)(const void* closure, Index index, int worker);
  const void* closure;
  // A cancellation or a pause keeps workers from starting another task. Both may be null.
  const Cancellation* cancellation;
  const std::atomic<bool>* pause;
};

// For each worker, the tasks of its share that nobody has started.
using Remainder = std::vector<std::pair<Index, Index>>;

// Never destroyed: its threads run until the process ends.
class ThreadPool {
 public:
  ThreadPool(int size, int first_seat);

  int size() const { return static_cast<int>(shares_.size()); }
  // The leader's number among the threads of all pools.
  int first_seat() const { return first_seat_; }
  std::mutex& leadership() { return leadership_; }

  // For the leader. These return whether every task was run, once none is running.
  bool run(const Loop& loop, Index count, bool keeps_workers_away);
  bool resume(const Loop& loop, const Remainder& remainder);
  Remainder remainder() const;

 private:
  // state_ packs the loop's number, whether workers may still join it, and how many are inside.
  static constexpr std::uint64_t kOpen = 1 << 16;
  static constexpr std::uint64_t kRound = 2 * kOpen;

  struct alignas(kCacheLine) Share {
    std::atomic<Index> next{0};
    Index end = 0;
  };

  bool run_shares(const Loop& loop);
  bool is_interrupted() const;
  bool work(int worker);
  [[noreturn]] void serve(int worker);
  void await_round_after(std::uint64_t round);
  void wake_sleepers();

  std::vector<Share> shares_;
  int first_seat_;
  Affinity affinity_;
  std::mutex leadership_, sleep_mutex_, failure_mutex_;
  std::exception_ptr failure_;
  std::condition_variable alarm_;
  alignas(kCacheLine) std::atomic<std::uint64_t> state_{0};
  Loop loop_{};
  alignas(kCacheLine) std::atomic<bool> asleep_{false};
};

}  // namespace kernelserve
