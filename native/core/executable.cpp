#include "core/executable.h"

#include <cmath>
#include <utility>

namespace kernelserve {
namespace {

// Batched calls take launches up to this long, about 100 µs, on a thread each.
constexpr double kLightWork = 1e7;
constexpr Index kLaunchBytes = 1024;

}  // namespace

Dataflow::Dataflow(std::vector<Index> input_alignments, std::vector<Launch> all_launches,
                   std::vector<int> output_slots, int steps, std::vector<Fold> all_folds)
    : alignments(std::move(input_alignments)),
      launches(std::move(all_launches)),
      outputs(std::move(output_slots)),
      step_count(steps),
      folds(std::move(all_folds)) {
  std::vector<int> last_use(alignments.size(), kAbsent), maker;
  const auto note = [](std::vector<int>& table, int slot, int launch) {
    if (slot == kAbsent) return;
    table.resize(std::max<std::size_t>(table.size(), slot + 1), kAbsent);
    table[slot] = launch;
  };
  for (int index = 0; index < static_cast<int>(launches.size()); ++index) {
    for (const int slot : launches[index].inputs) note(last_use, slot, index);
    for (const int slot : launches[index].outputs) {
      note(last_use, slot, index);
      note(maker, slot, index);
    }
  }
  for (const int slot : outputs) note(last_use, slot, kAbsent);
  slot_count = last_use.size();
  for (std::size_t slot = alignments.size(); slot < slot_count; ++slot) {
    if (last_use[slot] != kAbsent) launches[last_use[slot]].freed.push_back(static_cast<int>(slot));
  }
  for (std::size_t fold = 0; fold < folds.size(); ++fold) {
    launches.at(maker.at(folds[fold].slot)).folds.push_back(fold);
  }
}

std::vector<bool> Dataflow::needed(const Folding& folding, bool for_results) const {
  std::vector<bool> runs(launches.size(), for_results);
  if (folds.empty()) return runs;
  std::vector<bool> wanted(slot_count), kept(slot_count);
  for (const int slot : outputs) wanted[slot] = for_results;
  for (std::size_t fold = 0; fold < folds.size(); ++fold) {
    kept[folds[fold].slot] = folding.is_kept(fold);
    wanted[folds[fold].slot] = true;
  }
  for (auto index = launches.size(); index-- > 0;) {
    bool has_outputs = false, is_wanted = false;
    for (const int slot : launches[index].outputs) {
      has_outputs |= slot != kAbsent;
      is_wanted |= slot != kAbsent && wanted[slot] && !kept[slot];
    }
    runs[index] = has_outputs ? is_wanted : for_results;  // an update or a check has none
    for (const int slot : launches[index].inputs) {
      if (runs[index] && slot != kAbsent) wanted[slot] = true;
    }
  }
  return runs;
}

Executable::Executable(std::shared_ptr<const Dataflow> flow, std::vector<KernelPtr> kernels,
                       const std::vector<Index>& slot_bytes, std::vector<double> work,
                       const std::vector<Index>& scratch_bytes)
    : flow_(std::move(flow)), kernels_(std::move(kernels)), work_(std::move(work)) {
  const std::size_t launches = flow_->launches.size();
  if (slot_bytes.size() < flow_->slot_count || work_.size() != launches ||
      scratch_bytes.size() != launches) {
    throw std::logic_error("the sizes are not those of this dataflow");
  }
  input_bytes_.assign(slot_bytes.begin(), slot_bytes.begin() + flow_->alignments.size());
  peak_memory_ = find_peak(slot_bytes, scratch_bytes);
}

// Walks back through the launches. A slot is alive from the one that writes it to its last use.
double Executable::find_peak(const std::vector<Index>& slot_bytes,
                             const std::vector<Index>& scratch_bytes) const {
  std::vector<bool> is_alive(flow_->slot_count);
  double total = 0;
  const auto set_alive = [&](const std::vector<int>& slots, bool alive) {
    for (const int slot : slots) {
      if (slot < static_cast<int>(input_bytes_.size()) || is_alive[slot] == alive) continue;
      is_alive[slot] = alive;
      total += (alive ? 1.0 : -1.0) * std::max<Index>(slot_bytes[slot], 0);
    }
  };
  set_alive(flow_->outputs, true);
  for (const Launch& launch : flow_->launches) {
    const bool is_update = launch.outputs == std::vector{kAbsent};
    if (is_update) set_alive(launch.inputs, true);  // they are held until the commit
  }
  double peak = total;
  for (auto index = flow_->launches.size(); index-- > 0;) {
    const Launch& launch = flow_->launches[index];
    set_alive(launch.inputs, true);
    set_alive(launch.outputs, true);
    peak =
        std::max(peak, total + scratch_bytes[index] + kernels_.at(launch.kernel)->scratch_bytes());
    set_alive(launch.outputs, false);
  }
  return peak;
}

bool Executable::is_light(std::size_t launch) const { return work_[launch] <= kLightWork; }

double Executable::folded_work(std::vector<Buffer> slots) const {
  slots.resize(flow_->slot_count);
  const std::vector<bool> is_needed = flow_->needed(Folding(flow_->folds, slots), true);
  double work = 0;
  for (std::size_t launch = 0; launch < work_.size(); ++launch) {
    if (!is_needed[launch] && std::isfinite(work_[launch])) work += work_[launch];
  }
  return work;
}

Index Executable::held_bytes() const {
  Index bytes = kLaunchBytes * static_cast<Index>(flow_->launches.size() + flow_->slot_count);
  for (const KernelPtr& each : kernels_) bytes += each->held_bytes();
  return bytes;
}

Buffer Executable::adopt(std::size_t input, const char* data, Index bytes) const {
  const bool aligned = reinterpret_cast<std::uintptr_t>(data) % flow_->alignments.at(input) == 0;
  return aligned ? Buffer{data, bytes, nullptr, nullptr} : Buffer::copy_of(data, bytes);
}

std::vector<Buffer> Executable::slots_for(std::vector<Buffer> slots) const {
  if (slots.size() != input_bytes_.size()) throw std::logic_error("wrong number of inputs");
  for (std::size_t slot = 0; slot < slots.size(); ++slot) {
    if (slots[slot].data && input_bytes_[slot] > 0 && slots[slot].bytes != input_bytes_[slot]) {
      throw std::logic_error("an input is not the size that its plan was built for");
    }
  }
  slots.resize(flow_->slot_count);
  for (const Launch& each : flow_->launches) {
    for (int input = 0; input < static_cast<int>(each.inputs.size()); ++input) {
      const int slot = each.inputs[input];
      if (slot == kAbsent || !slots[slot].resident || kernel(each).reads_only_pack(input)) continue;
      slots[slot].resident->throw_if_released();
    }
  }
  return slots;
}

}  // namespace kernelserve
