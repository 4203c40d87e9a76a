#include "core/executable.h"

#include <utility>

namespace kernelserve {

Executable::Executable(std::vector<ExecutableInput> inputs, std::vector<Launch> launches,
                       std::vector<int> outputs, int step_count, std::vector<Fold> folds)
    : inputs_(std::move(inputs)),
      launches_(std::move(launches)),
      outputs_(std::move(outputs)),
      step_count_(step_count),
      folds_(std::move(folds)) {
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
    if (last_use[slot] != kAbsent)
      launches_[last_use[slot]].freed.push_back(static_cast<int>(slot));
  }
  for (std::size_t fold = 0; fold < folds_.size(); ++fold) {
    launches_.at(maker.at(folds_[fold].slot)).folds.push_back(fold);
  }
}

Buffer Executable::adopt(std::size_t input, const char* data, Index bytes) const {
  const bool aligned = reinterpret_cast<std::uintptr_t>(data) % inputs_.at(input).alignment == 0;
  return aligned ? Buffer{data, bytes, nullptr, nullptr} : Buffer::copy_of(data, bytes);
}

std::vector<Buffer> Executable::slots_for(std::vector<Buffer> slots) const {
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
  return slots;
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

}  // namespace kernelserve
