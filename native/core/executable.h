// The native half of a plan: an immutable list of kernels over numbered buffer slots.
#pragma once

#include <vector>

#include "core/cancellation.h"
#include "core/folding.h"
#include "core/kernel.h"

namespace kernelserve {

struct ExecutableInput {
  Index bytes;  // negative if it changes from call to call
  Index alignment;
};

struct Launch {
  KernelPtr kernel;
  std::vector<int> inputs, outputs;
  int step;  // of the program. Launches are timed and named by step.
};

struct StepReport {
  std::string impl;
  double microseconds = 0;
};

struct Outcome {
  std::vector<std::shared_ptr<Block>> outputs;
  std::vector<StepReport> steps;
  double packing_microseconds = 0;
};

struct StepFailed : InvalidValue {
  StepFailed(const InvalidValue& cause, int failed_step) : InvalidValue(cause), step(failed_step) {}
  int step;
};

class Executable {
 public:
  // The inputs fill the first slots.
  Executable(std::vector<ExecutableInput> inputs, std::vector<Launch> launches,
             std::vector<int> outputs, int step_count, std::vector<Fold> folds);

  // A caller's bytes as an input: where they are, or a copy if they are misaligned.
  Buffer adopt(std::size_t input, const char* data, Index bytes) const;

  // Either changes no variable and throws, or makes every update. `cancellation` may be null.
  Outcome run(std::vector<Buffer> inputs, const Cancellation* cancellation) const;
  // Only folds constants and packs resident weights. The other inputs may be empty.
  void prepare(std::vector<Buffer> inputs, const Cancellation* cancellation) const;

 private:
  // What happens after a launch.
  struct Aftermath {
    std::vector<int> freed;          // the slots that it was the last to use
    std::vector<std::size_t> folds;  // those that it fills
  };

  void start(std::vector<Buffer>& slots) const;
  // The launches that the results take, or else the folds that are not kept yet.
  std::vector<bool> needed(const Folding& folding, bool for_results) const;
  const char* launch(std::size_t index, Arguments& arguments, Folding& folding) const;

  std::vector<ExecutableInput> inputs_;
  std::vector<Launch> launches_;
  std::vector<int> outputs_;
  int step_count_;
  std::vector<Fold> folds_;
  std::size_t slot_count_;
  std::vector<Aftermath> after_;
};

}  // namespace kernelserve
