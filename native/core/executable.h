// An immutable list of kernels over numbered buffer slots.
#pragma once

#include <vector>

#include "core/cancellation.h"
#include "core/kernel.h"

namespace kernelserve {

struct ExecutableInput {
  Index bytes;  // negative if it changes from call to call
  Index alignment;
};

struct Step {
  KernelPtr kernel;
  std::vector<int> inputs, outputs;
  int group;  // the operator that the step is part of; steps are timed and named by group
};

struct GroupReport {
  std::string impl;
  double microseconds = 0;
};

struct Outcome {
  std::vector<std::shared_ptr<Block>> outputs;
  std::vector<GroupReport> groups;
  double packing_microseconds = 0;
};

struct StepFailed : InvalidValue {
  StepFailed(const InvalidValue& cause, int failed_group)
      : InvalidValue(cause), group(failed_group) {}
  int group;
};

class Executable {
 public:
  // The inputs fill the first slots.
  Executable(std::vector<ExecutableInput> inputs, std::vector<Step> steps, std::vector<int> outputs,
             int group_count);

  // A caller's bytes as an input: where they are, or a copy if they are misaligned.
  Buffer adopt(std::size_t input, const char* data, Index bytes) const;

  // Either changes no variable and throws, or makes every update. `cancellation` may be null.
  Outcome run(std::vector<Buffer> inputs, const Cancellation* cancellation) const;
  // Only packs the inputs that are resident weights.
  void prepare(std::vector<Buffer> inputs) const;

 private:
  void pack_weights(std::vector<Buffer>& slots) const;

  std::vector<ExecutableInput> inputs_;
  std::vector<Step> steps_;
  std::vector<int> outputs_;
  int group_count_;
  std::size_t slot_count_;
  std::vector<std::vector<int>> last_used_by_;  // for each step, the slots to free after it
};

}  // namespace kernelserve
