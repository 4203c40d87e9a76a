#include "core/run.h"

#include <algorithm>
#include <string_view>

#include "core/lanes.h"
#include "core/onednn.h"
#include "core/threads.h"

namespace kernelserve {
namespace {

constexpr const char* kFolded = "kernelserve:folded";
// Plans for different sizes differ by a few launches here and there.
constexpr std::size_t kLookahead = 64;

// Adds those of the names in "a+b" that the list lacks.
void mention(std::string& list, std::string_view names) {
  while (!names.empty()) {
    const std::string name(names.substr(0, names.find('+')));
    names.remove_prefix(std::min(names.size(), name.size() + 1));
    if (list.empty()) {
      list = name;
    } else if (("+" + list + "+").find("+" + name + "+") == std::string::npos) {
      list.append("+").append(name);
    }
  }
}

const char* run_kernel(const Executable& plan, const Launch& launch, Arguments& arguments) {
  try {
    const char* impl = plan.kernel(launch).run(arguments);
    throw_if_cancelled();
    return impl;
  } catch (const InvalidValue& error) {
    throw StepFailed(error, launch.step);
  }
}

}  // namespace

Stopwatch::Stopwatch() : last_(running_time()) {}

double Stopwatch::lap() {
  const auto last = std::exchange(last_, running_time());
  return std::chrono::duration<double, std::micro>(last_ - last).count();
}

PlanRun::PlanRun(const Executable& plan, std::vector<Buffer> inputs,
                 const Cancellation* cancellation)
    : plan_(plan),
      cancellation_(cancellation),
      slots_(plan.slots_for(std::move(inputs))),
      folding_(plan.flow().folds, slots_),
      is_needed_(plan.flow().needed(folding_, true)),
      is_for_fold_(plan.flow().needed(folding_, false)),
      has_new_folds_(std::count(is_for_fold_.begin(), is_for_fold_.end(), true) > 0) {
  const Watch watch(cancellation);
  Stopwatch stopwatch;
  outcome_.steps.resize(plan.flow().step_count);
  for (std::size_t index = 0; index < is_needed_.size(); ++index) {
    const Launch& each = plan.flow().launches[index];
    if (is_needed_[index]) plan.kernel(each).prepare({slots_, each.inputs, each.outputs});
  }
  outcome_.packing_microseconds = stopwatch.lap();
  arrive();
}

void PlanRun::step(Stopwatch& stopwatch) {
  const Watch watch(cancellation_);
  StepReport& report = outcome_.steps[launch().step];
  double& spent = is_for_fold_[next_] ? outcome_.packing_microseconds : report.microseconds;
  if (has_new_folds_ && is_needed_[next_]) {  // a weight may have been folded since the start
    kernel().prepare(*arguments_);
    outcome_.packing_microseconds += stopwatch.lap();
  }
  advance(is_needed_[next_] ? run_kernel(plan_, launch(), *arguments_) : kFolded);
  spent += stopwatch.lap();
}

void PlanRun::skip(const char* impl, double microseconds, int members) {
  outcome_.steps[launch().step].microseconds += microseconds;
  outcome_.batch_size = std::max(outcome_.batch_size, members);
  advance(impl);
  const Watch watch(cancellation_);
  throw_if_cancelled();
}

void PlanRun::advance(const char* impl) {
  const Launch& done = launch();
  if (StepReport& report = outcome_.steps[done.step]; !report.impl) {
    report.impl = impl;
  } else if (report.impl != impl) {
    mention(report.impls, report.impl);
    mention(report.impls, impl);
  }
  if (arguments_->commit) commits_.emplace_back(done.step, std::move(arguments_->commit));
  if (is_needed_[next_]) {
    for (const std::size_t fold : done.folds) folding_.keep(fold);
  }
  for (const int slot : done.freed) slots_[slot] = {};
  ++next_;
  arrive();
}

void PlanRun::arrive() {
  if (!is_done()) arguments_.emplace(slots_, launch().inputs, launch().outputs);
}

const void* PlanRun::shared_weight() const {
  return is_needed_[next_] ? kernel().shared_weight(*arguments_) : nullptr;
}

bool PlanRun::soon_reads(const void* weight) {
  const std::size_t end = std::min(next_ + kLookahead, is_needed_.size());
  for (std::size_t index = next_ + 1; index < end; ++index) {
    const Launch& each = plan_.flow().launches[index];
    if (plan_.kernel(each).shared_weight({slots_, each.inputs, each.outputs}) == weight)
      return true;
  }
  return false;
}

Outcome PlanRun::finish() {
  for (const int slot : plan_.flow().outputs) {  // no kernel writes an empty result
    const std::shared_ptr<Block>& block = slots_[slot].block;
    outcome_.outputs.push_back(block ? block : std::make_shared<Block>(0));
  }
  if (commits_.empty()) return std::move(outcome_);
  const Watch watch(nullptr);  // a commit that has begun must end
  Stopwatch stopwatch;
  for (const auto& [step, commit] : commits_) {
    commit();
    outcome_.steps[step].microseconds += stopwatch.lap();
  }
  return std::move(outcome_);
}

Outcome run_alone(const Executable& plan, std::vector<Buffer> inputs,
                  const Cancellation* cancellation) {
  const ThreadPoolLock pool_lock;
  const SingleThreaded single_threaded;
  advance_pack_clock();
  PlanRun run(plan, std::move(inputs), cancellation);
  for (Stopwatch stopwatch; !run.is_done();) run.step(stopwatch);
  return run.finish();
}

void prepare(const Executable& plan, std::vector<Buffer> inputs, const Cancellation* cancellation) {
  const ThreadPoolLock pool_lock;
  const SingleThreaded single_threaded;
  const Watch watch(cancellation);
  advance_pack_clock();
  std::vector<Buffer> slots = plan.slots_for(std::move(inputs));
  Folding folding(plan.flow().folds, slots);
  const std::vector<bool> is_needed = plan.flow().needed(folding, false);
  const std::vector<bool> will_run = plan.flow().needed(folding, true);
  for (std::size_t index = 0; index < is_needed.size(); ++index) {
    const Launch& launch = plan.flow().launches[index];
    Arguments arguments(slots, launch.inputs, launch.outputs);
    if (is_needed[index]) {
      run_kernel(plan, launch, arguments);
      for (const std::size_t fold : launch.folds) folding.keep(fold);
    } else if (will_run[index]) {
      plan.kernel(launch).prepare(arguments);
    }
    for (const int slot : launch.freed) slots[slot] = {};
  }
}

}  // namespace kernelserve
