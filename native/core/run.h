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
  std::string impl;
  double microseconds = 0;
};

struct Outcome {
  std::vector<std::shared_ptr<Block>> outputs;
  std::vector<StepReport> steps;
  double packing_microseconds = 0;  // and of whatever else later runs are spared, such as folding
  int batch_size = 1;               // the most calls that shared one of its launches
};

struct StepFailed : InvalidValue {
  StepFailed(const InvalidValue& cause, int failed_step) : InvalidValue(cause), step(failed_step) {}
  int step;
};

// Leaves out the time for which the plan was paused.
class Stopwatch {
 public:
  Stopwatch();
  double lap();

 private:
  std::chrono::steady_clock::time_point last_;
};

// It changes no variable until it finishes. Its thread must hold a TeamLock, or work for one.
class PlanRun {
 public:
  // Packs the resident weights. `cancellation` may be null.
  PlanRun(const Executable& plan, std::vector<Buffer> inputs, const Cancellation* cancellation);

  bool is_done() const { return next_ == plan_.launches().size(); }
  void step(Stopwatch& stopwatch);
  // Makes the updates.
  Outcome finish();

  // For a run in company: what its next launch is, and what it reads a little further on.
  bool is_light() const { return !is_needed_[next_] || (launch().is_light && !has_new_folds_); }
  Member member() { return {launch().kernel.get(), &*arguments_}; }
  const void* shared_weight() const;
  bool soon_reads(const void* weight);
  // Takes the next launch as done, by `members` calls together.
  void skip(const char* impl, double microseconds, int members);

 private:
  const Launch& launch() const { return plan_.launches()[next_]; }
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

// Either changes no variable and throws, or makes every update.
Outcome run_alone(const Executable& plan, std::vector<Buffer> inputs,
                  const Cancellation* cancellation);
// Only folds constants and packs resident weights. The other inputs may be empty.
void prepare(const Executable& plan, std::vector<Buffer> inputs, const Cancellation* cancellation);

}  // namespace kernelserve
