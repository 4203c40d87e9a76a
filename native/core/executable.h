// The native half of a plan: an immutable list of kernel launches over numbered buffer slots.
#pragma once

#include <memory>
#include <vector>

#include "core/folding.h"
#include "core/kernel.h"

namespace kernelserve {

struct Launch {
  int kernel;  // an index into the executable's kernels
  std::vector<int> inputs, outputs;
  int step;  // of the program. Launches are timed and named by step.

  std::vector<int> freed = {};          // the slots that it is the last to use
  std::vector<std::size_t> folds = {};  // the folded values that it computes
};

// Which launch reads and writes which slot. It has no sizes, so plans for many shapes share one.
struct Dataflow {
  // The inputs fill the first slots.
  Dataflow(std::vector<Index> input_alignments, std::vector<Launch> all_launches,
           std::vector<int> output_slots, int steps, std::vector<Fold> all_folds);

  // The launches that the results take, or else the folds that are not kept yet.
  std::vector<bool> needed(const Folding& folding, bool for_results) const;

  std::vector<Index> alignments;
  std::vector<Launch> launches;
  std::vector<int> outputs;
  int step_count;
  std::vector<Fold> folds;
  std::size_t slot_count;
};

// A dataflow with the kernels for one set of sizes. core/run.h runs one.
class Executable {
 public:
  // `slot_bytes` is negative for a slot whose size changes from call to call. An input that is
  // planned as empty may have any size too, if its kernel takes that from the buffer. `work` and
  // `scratch_bytes` have an entry for each launch; the latter come on top of the kernel's own.
  Executable(std::shared_ptr<const Dataflow> flow, std::vector<KernelPtr> kernels,
             const std::vector<Index>& slot_bytes, std::vector<double> work,
             const std::vector<Index>& scratch_bytes);

  const Dataflow& flow() const { return *flow_; }
  const Kernel& kernel(const Launch& launch) const { return *kernels_[launch.kernel]; }
  // Whether the launch is too short to be worth the thread pool.
  bool is_light(std::size_t launch) const;
  // The work of the launches that a run with these inputs skips, since their results are kept.
  double folded_work(std::vector<Buffer> inputs) const;
  // The most that a run's slots of fixed size and its scratch memory take at once, in bytes.
  double peak_memory() const { return peak_memory_; }
  // Roughly what the plan keeps in memory. What it shares with other plans is counted in full.
  Index held_bytes() const;

  // A caller's bytes as an input: where they are, or a copy if they are misaligned.
  Buffer adopt(std::size_t input, const char* data, Index bytes) const;
  // Checks the inputs, and adds the empty slots.
  std::vector<Buffer> slots_for(std::vector<Buffer> inputs) const;

 private:
  double find_peak(const std::vector<Index>& slot_bytes,
                   const std::vector<Index>& scratch_bytes) const;

  std::shared_ptr<const Dataflow> flow_;
  std::vector<KernelPtr> kernels_;
  std::vector<Index> input_bytes_;
  std::vector<double> work_;
  double peak_memory_;
};

}  // namespace kernelserve
