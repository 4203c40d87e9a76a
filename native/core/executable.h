// The native half of a plan: an immutable list of kernels over numbered buffer slots.
#pragma once

#include <vector>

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
  int step;       // of the program. Launches are timed and named by step.
  bool is_light;  // whether it is too short to be worth a team

  std::vector<int> freed = {};          // the slots that it is the last to use
  std::vector<std::size_t> folds = {};  // those that it fills
};

// core/run.h runs one.
class Executable {
 public:
  // The inputs fill the first slots.
  Executable(std::vector<ExecutableInput> inputs, std::vector<Launch> launches,
             std::vector<int> outputs, int step_count, std::vector<Fold> folds);

  const std::vector<Launch>& launches() const { return launches_; }
  const std::vector<int>& outputs() const { return outputs_; }
  const std::vector<Fold>& folds() const { return folds_; }
  int step_count() const { return step_count_; }

  // A caller's bytes as an input: where they are, or a copy if they are misaligned.
  Buffer adopt(std::size_t input, const char* data, Index bytes) const;
  // Checks the inputs, and adds the empty slots.
  std::vector<Buffer> slots_for(std::vector<Buffer> inputs) const;
  // The launches that the results take, or else the folds that are not kept yet.
  std::vector<bool> needed(const Folding& folding, bool for_results) const;

 private:
  std::vector<ExecutableInput> inputs_;
  std::vector<Launch> launches_;
  std::vector<int> outputs_;
  int step_count_;
  std::vector<Fold> folds_;
  std::size_t slot_count_;
};

}  // namespace kernelserve
