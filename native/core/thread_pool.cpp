#include "core/thread_pool.h"

#include <omp.h>

#include <chrono>
#include <thread>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace kernelserve {
namespace {

// How long a worker stays awake for the next loop. This spans the gap between one caller's
// requests, which makes them about a tenth faster than sleeping at once does. Longer gains nothing.
constexpr std::chrono::microseconds kSpinTime{500};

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

}  // namespace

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

ThreadPool::ThreadPool(int size, int first_seat) : shares_(size), first_seat_(first_seat) {
  for (int worker = 1; worker < size; ++worker) {
    std::thread thread([this, worker] { serve(worker); });
    affinity_.add(thread);
    thread.detach();
  }
}

bool ThreadPool::run(const Loop& loop, Index count, bool keeps_workers_away) {
  affinity_.follow_leader(keeps_workers_away);
  for (int worker = 0; worker < size(); ++worker) {
    shares_[worker].next.store(ceil_div(count * worker, size()), std::memory_order_relaxed);
    shares_[worker].end = ceil_div(count * (worker + 1), size());
  }
  return run_shares(loop);
}

bool ThreadPool::resume(const Loop& loop, const Remainder& remainder) {
  for (int worker = 0; worker < size(); ++worker) {
    shares_[worker].next.store(remainder[worker].first, std::memory_order_relaxed);
    shares_[worker].end = remainder[worker].second;
  }
  return run_shares(loop);
}

Remainder ThreadPool::remainder() const {
  Remainder left;
  for (const Share& share : shares_) left.emplace_back(share.next, share.end);
  return left;
}

bool ThreadPool::run_shares(const Loop& loop) {
  loop_ = loop;
  state_ += kRound + kOpen;
  wake_sleepers();
  const bool is_done = work(0);
  state_ -= kOpen;
  spin_until([&] { return state_ % kOpen == 0; });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  return is_done;
}

bool ThreadPool::is_interrupted() const {
  return (loop_.cancellation && loop_.cancellation->is_requested()) ||
         (loop_.pause && loop_.pause->load(std::memory_order_relaxed));
}

// Returns whether every task has been started.
bool ThreadPool::work(int worker) {
  for (int turn = 0; turn < size(); ++turn) {
    Share& share = shares_[(worker + turn) % size()];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      if (is_interrupted()) return false;
      const Index index = share.next.fetch_add(1, std::memory_order_relaxed);
      try {
        if (index < share.end) loop_.task(loop_.closure, index, worker);
      } catch (...) {
        const std::lock_guard lock(failure_mutex_);
        failure_ = std::current_exception();
      }
    }
  }
  return true;
}

void ThreadPool::serve(int worker) {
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

void ThreadPool::await_round_after(std::uint64_t round) {
  const auto started = [&] { return state_ / kRound != round; };
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  spin_until([&] { return started() || std::chrono::steady_clock::now() > deadline; });
  if (started()) return;
  std::unique_lock lock(sleep_mutex_);
  for (asleep_ = true; !started(); asleep_ = true) alarm_.wait(lock);
}

void ThreadPool::wake_sleepers() {
  if (!asleep_ || !asleep_.exchange(false)) return;
  {
    const std::lock_guard about_to_wait(sleep_mutex_);
  }
  alarm_.notify_all();
}

}  // namespace kernelserve
