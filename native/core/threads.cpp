#include "core/threads.h"

#include <stdexcept>
#include <utility>
#include <vector>

#include "core/lanes.h"
#include "core/thread_pool.h"

namespace kernelserve {
namespace {

using Clock = std::chrono::steady_clock;

// Where a thread stands in the plan that it runs, or helps to run.
struct Place {
  ThreadPool* pool = nullptr;
  const Cancellation* cancellation = nullptr;
  int worker = 0;
  bool is_in_loop = false;
};

struct ThreadState {
  Place place;
  Leader* leader = nullptr;
  Clock::duration paused{};
  unsigned float_mode = 0;  // the floating-point mode outside a plan
};

thread_local ThreadState self;

// Puts this thread in another place for a while.
class Visit {
 public:
  explicit Visit(const Place& place) : home_(std::exchange(self.place, place)) {}
  ~Visit() { self.place = home_; }

 private:
  Place home_;
};

// The first thread pools are the largest. Never destroyed, since their threads never end.
std::vector<ThreadPool*>& pools = *new std::vector<ThreadPool*>;
int all_threads = 1;

void pause_if_wanted() {
  Leader* leader = self.leader;
  if (!leader || self.place.is_in_loop || !leader->is_wanted) return;
  leader->is_wanted = false;
  const Visit preempting({self.place.pool});
  const auto started = running_time();
  const unsigned flushing = flush_subnormals();
  restore_float_mode(self.float_mode);  // Python must not lose its subnormal numbers
  leader->on_pause();
  restore_float_mode(flushing);
  self.paused += running_time() - started;
}

void throw_if_requested(const Cancellation* cancellation) {
  if (cancellation && cancellation->is_requested()) throw Cancelled();
}

}  // namespace

void set_lanes(int threads, int lanes) {
  if (lanes < 1 || threads < lanes) throw std::invalid_argument("every lane needs a thread");
  if (pools.empty()) {
    all_threads = threads;
    for (int lane = 0, seat = 0; lane < lanes; seat += pools[lane++]->size()) {
      pools.push_back(new ThreadPool(threads / lanes + (lane < threads % lanes), seat));
    }
  }
  if (all_threads != threads || lane_count() != lanes) {
    throw std::logic_error("the threads and the lanes are already set");
  }
}

int lane_count() { return std::max<int>(pools.size(), 1); }
int total_threads() { return all_threads; }
int thread_count() { return pools.empty() ? 1 : pools[0]->size(); }

int available_workers() {
  const Place& place = self.place;
  return place.pool && !place.is_in_loop ? place.pool->size() : 1;
}

int own_worker() { return self.place.worker; }

int seat_of(int worker) {
  const ThreadPool* pool = self.place.pool;
  return pool ? pool->first_seat() + worker : all_threads;
}

Leader::Leader(int lane, std::function<void()> pause)
    : pool(*pools.at(lane)), on_pause(std::move(pause)) {}

void Leader::attach() { self.leader = this; }

ThreadPoolLock::ThreadPoolLock() : float_mode_(flush_subnormals()) {
  self.float_mode = float_mode_;
  if (self.place.pool) return;  // this plan preempts one that already holds the pool
  if (self.leader) {
    locked_ = &self.leader->pool;
    locked_->leadership().lock();
  }
  for (auto pool = pools.begin(); !locked_ && pool != pools.end(); ++pool) {
    if ((*pool)->leadership().try_lock()) locked_ = *pool;
  }
  self.place.pool = locked_;
}

ThreadPoolLock::~ThreadPoolLock() {
  if (locked_) {
    self.place.pool = nullptr;
    locked_->leadership().unlock();
  }
  restore_float_mode(float_mode_);
}

Clock::time_point running_time() { return Clock::now() - self.paused; }

Watch::Watch(const Cancellation* cancellation)
    : previous_(std::exchange(self.place.cancellation, cancellation)) {}

Watch::~Watch() { self.place.cancellation = previous_; }

void throw_if_cancelled() {
  pause_if_wanted();
  throw_if_requested(self.place.cancellation);
}

void run_tasks(Index count, void (*task)(const void*, Index, int), const void* closure) {
  const Place place = self.place;
  if (!place.pool || place.is_in_loop) {
    for (Index index = 0; index < count; ++index) {
      task(closure, index, place.worker);
      throw_if_cancelled();
    }
    return;
  }
  const auto in_place = [=](Index index, int worker) {
    const Visit visit({place.pool, place.cancellation, worker, true});
    task(closure, index, worker);
  };
  const Loop loop{[](const void* call, Index index, int worker) {
                    (*static_cast<decltype(in_place)*>(call))(index, worker);
                  },
                  &in_place, place.cancellation, self.leader ? &self.leader->is_wanted : nullptr};
  for (bool is_done = place.pool->run(loop, count, self.leader != nullptr); !is_done;) {
    const Remainder remainder = place.pool->remainder();
    throw_if_cancelled();
    is_done = place.pool->resume(loop, remainder);
  }
  throw_if_requested(place.cancellation);
}

}  // namespace kernelserve
