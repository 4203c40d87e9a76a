#include "core/batch.h"

#include "core/lanes.h"
#include "core/onednn.h"
#include "core/threads.h"

namespace kernelserve {
namespace {

// A call that is under way.
struct Walker {
  BatchedCall* call;
  std::unique_ptr<PlanRun> run;  // null once it has ended

  template <class Action>
  void attempt(const Action& action) {
    try {
      action();
      if (!run->is_done()) return;
      call->outcome = run->finish();
    } catch (...) {
      call->failure = std::current_exception();
    }
    run.reset();
  }

  void step() {
    Stopwatch stopwatch;
    attempt([&] { run->step(stopwatch); });
  }

  bool is_at_own_step() const { return run && !run->shared_weight(); }
  bool is_at_light_step() const { return is_at_own_step() && run->is_light(); }
};

class BatchRun {
 public:
  explicit BatchRun(std::vector<BatchedCall>& calls) {
    for (BatchedCall& call : calls) {
      Walker& walker = walkers_.emplace_back(Walker{&call, nullptr});
      walker.attempt([&] {
        walker.run =
            std::make_unique<PlanRun>(*call.plan, std::move(call.inputs), call.cancellation);
      });
    }
  }

  std::string run() {
    for (forget_ended(); !walkers_.empty(); forget_ended()) {
      if (!take_light_steps() && !take_heavy_steps()) take_shared_step();
    }
    return failure_;
  }

 private:
  void forget_ended() {
    const auto has_ended = [](const Walker& walker) { return !walker.run; };
    walkers_.erase(std::remove_if(walkers_.begin(), walkers_.end(), has_ended), walkers_.end());
  }

  // Light steps are too short to share out well, so each thread takes whole calls.
  bool take_light_steps() {
    const auto is_light = [](const Walker& walker) { return walker.is_at_light_step(); };
    if (std::none_of(walkers_.begin(), walkers_.end(), is_light)) return false;
    const auto walk = [&](Index begin, Index end, int) {
      for (Index index = begin; index < end; ++index) {
        for (int steps = 0; steps < kMostLightSteps && is_light(walkers_[index]); ++steps) {
          walkers_[index].step();
        }
      }
    };
    parallel_for(static_cast<Index>(walkers_.size()), kLeastSharedCost, walk);
    return true;
  }

  bool take_heavy_steps() {
    bool took_any = false;
    for (Walker& walker : walkers_) {
      if (!walker.is_at_own_step()) continue;
      walker.step();
      took_any = true;
    }
    return took_any;
  }

  // Every call waits at a weight. One that is behind goes first, so that it catches up.
  Walker& hindmost() {
    Walker* chosen = &walkers_[0];
    for (Walker& walker : walkers_) {
      const void* weight = chosen->run->shared_weight();
      if (walker.run->shared_weight() != weight && walker.run->soon_reads(weight)) chosen = &walker;
    }
    return *chosen;
  }

  void take_shared_step() {
    Walker& first = hindmost();
    const void* weight = first.run->shared_weight();
    std::vector<Walker*> batch{&first};
    std::vector<Member> members{first.run->member()};
    for (Walker& walker : walkers_) {
      if (&walker == &first || walker.run->shared_weight() != weight) continue;
      if (!members[0].kernel->can_batch_with(*members[0].arguments, walker.run->member())) continue;
      batch.push_back(&walker);
      members.push_back(walker.run->member());
    }
    Stopwatch stopwatch;
    if (const char* impl = members.size() > 1 ? run_batched(members) : nullptr) {
      const double microseconds = stopwatch.lap();
      for (Walker* walker : batch) {
        walker->attempt([&] { walker->run->skip(impl, microseconds, members.size()); });
      }
    } else {
      for (Walker* walker : batch) walker->step();
    }
  }

  // The name of the implementation that ran, or null if the batched launch failed.
  const char* run_batched(const std::vector<Member>& members) {
    try {
      return members[0].kernel->run_batched(members);
    } catch (const std::exception& error) {
      failure_ = error.what();
      return nullptr;
    }
  }

  // The most light steps that a call takes in one go, since the batch cannot be preempted
  // meanwhile.
  static constexpr int kMostLightSteps = 32;

  std::vector<Walker> walkers_;
  std::string failure_;
};

}  // namespace

BatchReport run_batch(std::vector<BatchedCall>& calls) {
  const ThreadPoolLock pool_lock;
  const SingleThreaded single_threaded;
  advance_pack_clock();
  Stopwatch stopwatch;
  std::string batching_failure = BatchRun(calls).run();
  return {stopwatch.lap(), std::move(batching_failure)};
}

}  // namespace kernelserve
