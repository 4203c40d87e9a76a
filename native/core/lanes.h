// Lanes: the threads are split into teams, and each team runs one plan, or one group, at a time.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>

namespace kernelserve {

class Team;

// Starts the workers. Call it once, before any plan is built.
void set_lanes(int threads, int lanes);
int lane_count();
int total_threads();

// A thread that leads one lane for good, and whose plans can be paused.
class Leader {
 public:
  // The paused plan's thread calls `on_pause`, which may run other plans.
  Leader(int lane, std::function<void()> on_pause);

  // Makes the calling thread this leader.
  void attach();
  // From any thread. The plan pauses before its next step, or its next range of a loop.
  void request_pause() { is_wanted = true; }

  Team& team;
  const std::function<void()> on_pause;
  std::atomic<bool> is_wanted{false};
};

// Gives this thread's loops a team until it is dropped: a leader's own, or else any that is free.
// If none is, they run on this thread alone.
class TeamLock {
 public:
  TeamLock();
  ~TeamLock();

 private:
  unsigned float_mode_;
  Team* locked_ = nullptr;
};

// Stands still while this thread's plan is paused.
std::chrono::steady_clock::time_point running_time();

// A number for a worker of this thread's team, which no worker of another team has.
int seat_of(int worker);

}  // namespace kernelserve
