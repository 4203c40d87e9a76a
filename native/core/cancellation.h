// Stopping a plan that is under way.
#pragma once

#include <atomic>
#include <exception>

namespace kernelserve {

// Any thread may set it. The plan notices before its next step, or its next range of a loop.
class Cancellation {
 public:
  void request() { requested_.store(true, std::memory_order_relaxed); }
  bool is_requested() const { return requested_.load(std::memory_order_relaxed); }

 private:
  std::atomic<bool> requested_{false};
};

struct Cancelled : std::exception {
  const char* what() const noexcept override { return "the plan was cancelled"; }
};

}  // namespace kernelserve
