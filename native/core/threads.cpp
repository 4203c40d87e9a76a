#include "core/threads.h"

#include <omp.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "core/affinity.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace kernelserve {
namespace {

// How long a worker stays awake for the next loop. This spans the gap between one caller's
// requests, which makes them about a tenth faster than sleeping at once does. Longer gains nothing.
constexpr std::chrono::microseconds kSpinTime{500};

// Subnormal numbers can slow an LSTM twentyfold. Returns the mode to restore.
unsigned flush_subnormals() {
#ifdef __SSE2__
  constexpr unsigned kFlushResultsAndInputs = 0x8040;
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(mode | kFlushResultsAndInputs);
  return mode;
#else
  return 0;
#endif
}

void restore_float_mode([[maybe_unused]] unsigned mode) {
#ifdef __SSE2__
  _mm_setcsr(mode);
#endif
}

// Yields now and then, since the thread that is waited for may need this very core.
template <class Done>
void spin_until(const Done& done) {
  for (unsigned spins = 1; !done(); ++spins) {
#ifdef __SSE2__
    _mm_pause();
#endif
    if (spins % 128 == 0) std::this_thread::yield();
  }
}

class Team {
 public:
  explicit Team(int size) : shares_(size) {
    for (int worker = 1; worker < size; ++worker) {
      std::thread thread([this, worker] { serve(worker); });
      affinity_.add(thread);
      thread.detach();
    }
  }

  int size() const { return static_cast<int>(shares_.size()); }

  void lock() { leader_.lock(); }
  void unlock() {
    watch(nullptr);
    leader_.unlock();
  }

  void watch(const Cancellation* cancellation) { cancellation_ = cancellation; }
  bool is_cancelled() const { return cancellation_ && cancellation_->is_requested(); }

  void run(Index count, void (*task)(const void*, Index, int), const void* closure) {
    affinity_.follow_leader();
    task_ = task;
    closure_ = closure;
    for (int worker = 0; worker < size(); ++worker) {
      shares_[worker].next.store(ceil_div(count * worker, size()), std::memory_order_relaxed);
      shares_[worker].end = ceil_div(count * (worker + 1), size());
    }
    state_ += kRound + kOpen;
    wake_sleepers();
    work(0);
    state_ -= kOpen;
    spin_until([&] { return state_ % kOpen == 0; });
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
    if (is_cancelled()) throw Cancelled();
  }

 private:
  // state_ packs the loop's number, whether workers may still join it, and how many are inside.
  static constexpr std::uint64_t kOpen = 1 << 16;
  static constexpr std::uint64_t kRound = 2 * kOpen;

  struct alignas(kCacheLine) Share {
    std::atomic<Index> next{0};
    Index end = 0;
  };

  void work(int worker) {
    for (int turn = 0; turn < size(); ++turn) {
      Share& share = shares_[(worker + turn) % size()];
      while (share.next.load(std::memory_order_relaxed) < share.end && !is_cancelled()) {
        const Index index = share.next.fetch_add(1, std::memory_order_relaxed);
        if (index < share.end) attempt(index, worker);
      }
    }
  }

  void attempt(Index index, int worker) {
    try {
      task_(closure_, index, worker);
    } catch (...) {
      const std::lock_guard lock(failure_mutex_);
      failure_ = std::current_exception();
    }
  }

  [[noreturn]] void serve(int worker) {
    flush_subnormals();
    omp_set_num_threads(1);
    for (std::uint64_t round = 0;;) {
      await_round_after(round);
      std::uint64_t state = state_;
      while ((state & kOpen) && !state_.compare_exchange_weak(state, state + 1)) {
      }
      round = state / kRound;
      if (state & kOpen) {
        work(worker);
        --state_;
      }
    }
  }

  void await_round_after(std::uint64_t round) {
    const auto started = [&] { return state_ / kRound != round; };
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    spin_until([&] { return started() || std::chrono::steady_clock::now() > deadline; });
    if (started()) return;
    std::unique_lock lock(sleep_mutex_);
    for (asleep_ = true; !started(); asleep_ = true) alarm_.wait(lock);
  }

  void wake_sleepers() {
    if (!asleep_ || !asleep_.exchange(false)) return;
    {
      const std::lock_guard about_to_wait(sleep_mutex_);
    }
    alarm_.notify_all();
  }

  std::vector<Share> shares_;
  const Cancellation* cancellation_ = nullptr;
  Affinity affinity_;
  std::mutex leader_, sleep_mutex_, failure_mutex_;
  std::exception_ptr failure_;
  std::condition_variable alarm_;
  alignas(kCacheLine) std::atomic<std::uint64_t> state_{0};
  void (*task_)(const void*, Index, int) = nullptr;
  const void* closure_ = nullptr;
  alignas(kCacheLine) std::atomic<bool> asleep_{false};
};

// Never destroyed: its threads run until the process ends.
Team* team = nullptr;

Team& the_team() {
  if (team == nullptr) team = new Team(1);
  return *team;
}

}  // namespace

void set_thread_count(int count) {
  if (count < 1) throw std::invalid_argument("the thread count must be at least 1");
  if (team == nullptr) team = new Team(count);
  if (team->size() != count) throw std::logic_error("the thread count is already set");
}

int thread_count() { return the_team().size(); }

TeamLock::TeamLock() : float_mode_(flush_subnormals()) { the_team().lock(); }

TeamLock::~TeamLock() {
  the_team().unlock();
  restore_float_mode(float_mode_);
}

void watch(const Cancellation* cancellation) { the_team().watch(cancellation); }

void throw_if_cancelled() {
  if (the_team().is_cancelled()) throw Cancelled();
}

void run_tasks(Index count, void (*task)(const void*, Index, int), const void* closure) {
  the_team().run(count, task, closure);
}

}  // namespace kernelserve
