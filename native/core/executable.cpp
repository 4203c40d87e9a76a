#include "core/executable.h"

#include <chrono>
#include <string_view>
#include <utility>

#include "core/onednn.h"
#include "core/threads.h"

namespace kernelserve {
namespace {

constexpr const char* kFolded = "kernelserve:folded";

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

Executable::Executable(std::vector<ExecutableInput> inputs, std::vector<Launch> launches,
                       std::vector<int> outputs, int step_count, std::vector<Fold> folds)
    : inputs_(std::move(inputs)),
      launches_(std::move(launches)),
      outputs_(std::move(outputs)),
      step_count_(step_count),
      folds_(std::move(folds)),
      after_(launches_.size()) {
  std::vector<int> last_use(inputs_.size(), kAbsent), maker;
  const auto note = [](std::vector<int>& table, int slot, int launch) {
    if (slot == kAbsent) return;
    table.resize(std::max<std::size_t>(table.size(), slot + 1), kAbsent);
    table[slot] = launch;
  };
  for (int index = 0; index < static_cast<int>(launches_.size()); ++index) {
    for (const int slot : launches_[index].inputs) note(last_use, slot, index);
    for (const int slot : launches_[index].outputs) {
      note(last_use, slot, index);
      note(maker, slot, index);
    }
  }
  for (const int slot : outputs_) note(last_use, slot, kAbsent);
  slot_count_ = last_use.size();
  for (std::size_t slot = inputs_.size(); slot < slot_count_; ++slot) {
    if (last_use[slot] != kAbsent) after_[last_use[slot]].freed.push_back(static_cast<int>(slot));
  }
  for (std::size_t fold = 0; fold < folds_.size(); ++fold) {
    after_.at(maker.at(folds_[fold].slot)).folds.push_back(fold);
  }
}

Buffer Executable::adopt(std::size_t input, const char* data, Index bytes) const {
  const bool aligned = reinterpret_cast<std::uintptr_t>(data) % inputs_.at(input).alignment == 0;
  return aligned ? Buffer{data, bytes, nullptr, nullptr} : Buffer::copy_of(data, bytes);
}

void Executable::start(std::vector<Buffer>& slots) const {
  if (slots.size() != inputs_.size()) throw std::logic_error("wrong number of inputs");
  for (std::size_t slot = 0; slot < slots.size(); ++slot) {
    if (slots[slot].data && inputs_[slot].bytes >= 0 && slots[slot].bytes != inputs_[slot].bytes) {
      throw std::logic_error("an input is not the size that its plan was built for");
    }
  }
  slots.resize(slot_count_);
  for (const Launch& each : launches_) {
    for (int input = 0; input < static_cast<int>(each.inputs.size()); ++input) {
      const int slot = each.inputs[input];
      if (slot == kAbsent || !slots[slot].resident || each.kernel->reads_only_pack(input)) continue;
      slots[slot].resident->throw_if_released();
    }
  }
  advance_pack_clock();
}

std::vector<bool> Executable::needed(const Folding& folding, bool for_results) const {
  std::vector<bool> launches(launches_.size(), for_results);
  if (folds_.empty()) return launches;
  std::vector<bool> wanted(slot_count_), kept(slot_count_);
  for (const int slot : outputs_) wanted[slot] = for_results;
  for (std::size_t fold = 0; fold < folds_.size(); ++fold) {
    kept[folds_[fold].slot] = folding.is_kept(fold);
    wanted[folds_[fold].slot] = true;
  }
  for (auto index = launches_.size(); index-- > 0;) {
    bool has_outputs = false, is_wanted = false;
    for (const int slot : launches_[index].outputs) {
      has_outputs |= slot != kAbsent;
      is_wanted |= slot != kAbsent && wanted[slot] && !kept[slot];
    }
    launches[index] = has_outputs ? is_wanted : for_results;  // an update or a check has none
    for (const int slot : launches_[index].inputs) {
      if (launches[index] && slot != kAbsent) wanted[slot] = true;
    }
  }
  return launches;
}

const char* Executable::launch(std::size_t index, Arguments& arguments, Folding& folding) const {
  try {
    const char* impl = launches_[index].kernel->run(arguments);
    for (const std::size_t fold : after_[index].folds) folding.keep(fold);
    throw_if_cancelled();
    return impl;
  } catch (const InvalidValue& error) {
    throw StepFailed(error, launches_[index].step);
  }
}

void Executable::prepare(std::vector<Buffer> slots, const Cancellation* cancellation) const {
  const TeamLock team_lock;
  watch(cancellation);
  const SingleThreaded single_threaded;
  start(slots);
  Folding folding(folds_, slots);
  const std::vector<bool> is_needed = needed(folding, false), will_run = needed(folding, true);
  for (std::size_t index = 0; index < launches_.size(); ++index) {
    Arguments arguments(slots, launches_[index].inputs, launches_[index].outputs);
    if (is_needed[index]) launch(index, arguments, folding);
    if (will_run[index] && !is_needed[index]) launches_[index].kernel->prepare(arguments);
    for (const int slot : after_[index].freed) slots[slot] = {};
  }
}

Outcome Executable::run(std::vector<Buffer> slots, const Cancellation* cancellation) const {
  const TeamLock team_lock;
  watch(cancellation);
  const SingleThreaded single_threaded;
  Outcome outcome;
  outcome.steps.resize(step_count_);
  std::vector<std::pair<int, Arguments::Commit>> commits;

  Stopwatch stopwatch;
  start(slots);
  Folding folding(folds_, slots);
  const std::vector<bool> is_needed = needed(folding, true);
  for (std::size_t index = 0; index < launches_.size(); ++index) {
    const Launch& each = launches_[index];
    if (is_needed[index]) each.kernel->prepare({slots, each.inputs, each.outputs});
  }
  outcome.packing_microseconds = stopwatch.lap();

  for (std::size_t index = 0; index < launches_.size(); ++index) {
    const Launch& each = launches_[index];
    StepReport& report = outcome.steps[each.step];
    Arguments arguments(slots, each.inputs, each.outputs);
    mention(report.impl, is_needed[index] ? launch(index, arguments, folding) : kFolded);
    if (arguments.commit) commits.emplace_back(each.step, std::move(arguments.commit));
    for (const int slot : after_[index].freed) slots[slot] = {};
    report.microseconds += stopwatch.lap();
  }
  for (const int slot : outputs_) {  // no kernel writes an empty result
    outcome.outputs.push_back(slots[slot].block ? slots[slot].block : std::make_shared<Block>(0));
  }

  watch(nullptr);  // a commit that has begun must end
  for (const auto& [step, commit] : commits) {
    commit();
    outcome.steps[step].microseconds += stopwatch.lap();
  }
  return outcome;
}

}  // namespace kernelserve
