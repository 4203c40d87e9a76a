#include "core/executable.h"

#include <chrono>
#include <string_view>
#include <utility>

#include "core/onednn.h"
#include "core/threads.h"

namespace kernelserve {
namespace {

class Stopwatch {
 public:
  double lap() {
    const auto last = std::exchange(last_, std::chrono::steady_clock::now());
    return std::chrono::duration<double, std::micro>(last_ - last).count();
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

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

}  // namespace

Executable::Executable(std::vector<ExecutableInput> inputs, std::vector<Step> steps,
                       std::vector<int> outputs, int group_count)
    : inputs_(std::move(inputs)),
      steps_(std::move(steps)),
      outputs_(std::move(outputs)),
      group_count_(group_count),
      last_used_by_(steps_.size()) {
  std::vector<int> last_use(inputs_.size(), kAbsent);
  const auto note_use = [&](int slot, int step) {
    if (slot == kAbsent) return;
    last_use.resize(std::max<std::size_t>(last_use.size(), slot + 1), kAbsent);
    last_use[slot] = step;
  };
  for (int index = 0; index < static_cast<int>(steps_.size()); ++index) {
    for (const int slot : steps_[index].inputs) note_use(slot, index);
    for (const int slot : steps_[index].outputs) note_use(slot, index);
  }
  for (const int slot : outputs_) note_use(slot, kAbsent);
  slot_count_ = last_use.size();
  for (std::size_t slot = inputs_.size(); slot < slot_count_; ++slot) {
    if (last_use[slot] != kAbsent) last_used_by_[last_use[slot]].push_back(static_cast<int>(slot));
  }
}

Buffer Executable::adopt(std::size_t input, const char* data, Index bytes) const {
  const bool aligned = reinterpret_cast<std::uintptr_t>(data) % inputs_.at(input).alignment == 0;
  return aligned ? Buffer{data, bytes, nullptr, nullptr} : Buffer::copy_of(data, bytes);
}

void Executable::pack_weights(std::vector<Buffer>& slots) const {
  if (slots.size() != inputs_.size()) throw std::logic_error("wrong number of inputs");
  for (std::size_t slot = 0; slot < slots.size(); ++slot) {
    if (slots[slot].data && inputs_[slot].bytes >= 0 && slots[slot].bytes != inputs_[slot].bytes) {
      throw std::logic_error("an input is not the size that its plan was built for");
    }
  }
  slots.resize(slot_count_);
  advance_pack_clock();
  for (const Step& step : steps_) step.kernel->prepare({slots, step.inputs, step.outputs});
}

void Executable::prepare(std::vector<Buffer> slots) const {
  const TeamLock team_lock;
  const SingleThreaded single_threaded;
  pack_weights(slots);
}

Outcome Executable::run(std::vector<Buffer> slots, const Cancellation* cancellation) const {
  const TeamLock team_lock;
  watch(cancellation);
  const SingleThreaded single_threaded;
  Outcome outcome;
  outcome.groups.resize(group_count_);
  std::vector<std::pair<int, Arguments::Commit>> commits;

  Stopwatch stopwatch;
  pack_weights(slots);
  outcome.packing_microseconds = stopwatch.lap();

  for (std::size_t index = 0; index < steps_.size(); ++index) {
    const Step& step = steps_[index];
    GroupReport& report = outcome.groups[step.group];
    Arguments arguments(slots, step.inputs, step.outputs);
    try {
      mention(report.impl, step.kernel->run(arguments));
    } catch (const InvalidValue& error) {
      throw StepFailed(error, step.group);
    }
    if (arguments.commit) commits.emplace_back(step.group, std::move(arguments.commit));
    for (const int slot : last_used_by_[index]) slots[slot] = {};
    report.microseconds += stopwatch.lap();
    throw_if_cancelled();
  }
  for (const int slot : outputs_) {  // no kernel writes an empty result
    outcome.outputs.push_back(slots[slot].block ? slots[slot].block : std::make_shared<Block>(0));
  }

  watch(nullptr);  // a commit that has begun must end
  for (const auto& [group, commit] : commits) {
    commit();
    outcome.groups[group].microseconds += stopwatch.lap();
  }
  return outcome;
}

}  // namespace kernelserve
