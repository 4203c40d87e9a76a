// Lanes: the threads are split into thread pools, and each runs one plan, or one dynamic batch, at
// a time. Lanes share plans, primitives and packs.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>

namespace kernelserve {

class ThreadPool;

// Starts the workers. Call it once, before any plan is built.
void set_lanes(int threads, int lanes);
int lane_count();
int total_threads();

// A thread that leads one lane for good, and whose plans can be preempted.
class Leader {
 public:
  // Preemption pauses a plan: its thread calls `on_pause`, which runs the more urgent plans.
  Leader(int lane, std::function<void()> on_pause);

  // Makes the calling thread this leader.
  void attach();
  // Any thread may call it. The plan pauses before its next step, or its next range of a loop.
  void request_pause() { is_wanted = true; }

  ThreadPool& pool;
  const std::function<void()> on_pause;
  std::atomic<bool> is_wanted{false};
};

// While it lives, this thread's loops have a thread pool: a leader's own, or else any that is free.
// If none is, they run on this thread alone.
class ThreadPoolLock {
 public:
  ThreadPoolLock();
  ~ThreadPoolLock();

 private:
  unsigned float_mode_;
  ThreadPool* locked_ = nullptr;
};

// A clock that stands still while this thread's plan is preempted.
std::chrono::steady_clock::time_point running_time();

// Numbers a worker of the calling thread's pool, uniquely among the workers of all pools.
int seat_of(int worker);

}  // namespace kernelserve
