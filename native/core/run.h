// One call's way through its plan, a launch at a time.
#pragma once

#include <chrono>
#include <optional>
#include <utility>
#include <vector>

#include "core/cancellation.h"
#include "core/executable.h"

namespace kernelserve {

struct StepReport {
  const char* impl = nullptr;  // of its launches, which the plan or a batch's kernel keeps alive
  std::string impls;           // instead, if they had several
  double microseconds = 0;
};

struct Outcome {
  std::vector<std::shared_ptr<Block>> outputs;
  std::vector<StepReport> steps;
  double packing_microseconds = 0;  // includes other one-time work, such as constant folding
  int batch_size = 1;               // the most calls that shared one of its launches
};

struct StepFailed : InvalidValue {
  StepFailed(const InvalidValue& cause, int failed_step) : InvalidValue(cause), step(failed_step) {}
  int step;
};

// Times a step, without the time for which its plan was preempted.
class Stopwatch {
 public:
  Stopwatch();
  double lap();

 private:
  std::chrono::steady_clock::time_point last_;
};

// One run of a plan, which changes no variable before finish(). Its thread must hold a
// ThreadPoolLock, or work for one.
class PlanRun {
 public:
  // Packs the resident weights. `cancellation` may be null.
  PlanRun(const Executable& plan, std::vector<Buffer> inputs, const Cancellation* cancellation);

  bool is_done() const { return next_ == plan_.flow().launches.size(); }
  void step(Stopwatch& stopwatch);
  // Commits the updates to variables.
  Outcome finish();

  // For dynamic batching: the next launch, and the weights that the launches after it read.
  bool is_light() const { return !is_needed_[next_] || (plan_.is_light(next_) && !has_new_folds_); }
  Member member() { return {&kernel(), &*arguments_}; }
  const void* shared_weight() const;
  bool soon_reads(const void* weight);
  // Skips the next launch, which a batch of `members` calls has just run.
  void skip(const char* impl, double microseconds, int members);

 private:
  const Launch& launch() const { return plan_.flow().launches[next_]; }
  const Kernel& kernel() const { return plan_.kernel(launch()); }
  void advance(const char* impl);
  void arrive();

  const Executable& plan_;
  const Cancellation* cancellation_;
  std::vector<Buffer> slots_;
  Folding folding_;
  std::vector<bool> is_needed_, is_for_fold_;
  bool has_new_folds_;
  std::size_t next_ = 0;
  std::optional<Arguments> arguments_;  // of the next launch
  std::vector<std::pair<int, Arguments::Commit>> commits_;
  Outcome outcome_;
};

// Runs a whole plan. It either makes every update, or throws and changes no variable.
Outcome run_alone(const Executable& plan, std::vector<Buffer> inputs,
                  const Cancellation* cancellation);
// Only folds constants and packs resident weights. The other inputs may be empty.
void prepare(const Executable& plan, std::vector<Buffer> inputs, const Cancellation* cancellation);

}  // namespace kernelserve
