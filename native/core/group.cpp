#include "core/group.h"

#include "core/lanes.h"
#include "core/onednn.h"
#include "core/threads.h"

namespace kernelserve {
namespace {

// A call that is under way.
struct Walker {
  GroupedCall* call;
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

class Group {
 public:
  explicit Group(std::vector<GroupedCall>& calls) {
    for (GroupedCall& call : calls) {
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

  // These are too short to share out well, so each thread takes whole calls.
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
    std::vector<Walker*> company{&first};
    std::vector<Member> members{first.run->member()};
    for (Walker& walker : walkers_) {
      if (&walker == &first || walker.run->shared_weight() != weight) continue;
      if (!members[0].kernel->joins(*members[0].arguments, walker.run->member())) continue;
      company.push_back(&walker);
      members.push_back(walker.run->member());
    }
    Stopwatch stopwatch;
    if (const char* impl = members.size() > 1 ? run_together(members) : nullptr) {
      const double microseconds = stopwatch.lap();
      for (Walker* walker : company) {
        walker->attempt([&] { walker->run->skip(impl, microseconds, members.size()); });
      }
    } else {
      for (Walker* walker : company) walker->step();
    }
  }

  // Null if it fails.
  const char* run_together(const std::vector<Member>& members) {
    try {
      return members[0].kernel->run_together(members);
    } catch (const std::exception& error) {
      failure_ = error.what();
      return nullptr;
    }
  }

  // In one go, since the group cannot pause meanwhile.
  static constexpr int kMostLightSteps = 32;

  std::vector<Walker> walkers_;
  std::string failure_;
};

}  // namespace

GroupReport run_group(std::vector<GroupedCall>& calls) {
  const TeamLock team_lock;
  const SingleThreaded single_threaded;
  advance_pack_clock();
  Stopwatch stopwatch;
  std::string failed_merge = Group(calls).run();
  return {stopwatch.lap(), std::move(failed_merge)};
}

}  // namespace kernelserve
