// The order in which a formula's values are loaded and computed, and where each is kept.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/kernels.h"

namespace kernelserve::formula {

constexpr int kNone = -1;

// Loads an input, or applies a function, leaving the value in one of the worker's scratch blocks.
struct Task {
  int value, scratch;
};

// A value gets a scratch when it is first needed and gives it up after its last use, so a chain of
// any length stays within a few scratches, and those stay in the cache.
class Schedule {
 public:
  // `repeats` tells which inputs are shorter than a block.
  Schedule(const Formula& formula, std::vector<bool> repeats) {
    const int inputs = static_cast<int>(repeats.size());
    const int first_result = inputs + static_cast<int>(formula.literals.size());
    const int values = first_result + static_cast<int>(formula.instructions.size());
    std::vector<int> last_use(values, kNone);
    scratch_of_.assign(values, kNone);
    repeats.resize(values, true);
    for (int value = first_result; value < values; ++value) {
      for (const int operand : formula.instructions[value - first_result].second) {
        if (operand < 0 || operand >= value) throw std::logic_error("malformed formula");
        last_use[operand] = value;
        if (!repeats[operand]) repeats[value] = false;
      }
    }

    if (values == 1 && inputs == 1) add(0);
    for (int value = first_result; value < values; ++value) {
      // The newest is released last and reused first, since its scratch is in the cache.
      std::vector<int> operands = formula.instructions[value - first_result].second;
      std::sort(operands.begin(), operands.end());
      for (const int operand : operands) {
        if (operand < inputs && scratch_of_[operand] == kNone) add(operand);
      }
      // The result may overwrite an operand, but not one that is read again as it repeats.
      for (const int operand : operands) {
        if (last_use[operand] == value && !repeats[operand]) release(operand);
      }
      add(value);
      for (const int operand : operands) {
        if (last_use[operand] == value) release(operand);
      }
    }
  }

  std::vector<Task> tasks;
  int scratches = 0;

 private:
  void add(int value) {
    if (free_.empty()) free_.push_back(scratches++);
    tasks.push_back({value, scratch_of_[value] = free_.back()});
    free_.pop_back();
  }

  void release(int value) {
    if (scratch_of_[value] != kNone) free_.push_back(std::exchange(scratch_of_[value], kNone));
  }

  std::vector<int> scratch_of_, free_;
};

}  // namespace kernelserve::formula
