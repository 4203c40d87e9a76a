// The folded values of one run: those that come from constants alone, and are kept with the packs.
#pragma once

#include <string>
#include <vector>

#include "core/kernel.h"

namespace kernelserve {

struct Fold {
  int slot;
  std::vector<int> sources;  // inputs: resident constants, at least one, and short literals
  std::string digest;        // of the sources' types, and of the steps that compute the value
};

// A value that finds no room in the cache is computed by each run, like any other intermediate.
class Folding {
 public:
  // Puts the values that are kept already into their slots.
  Folding(const std::vector<Fold>& folds, std::vector<Buffer>& slots);

  bool is_kept(std::size_t fold) const { return entries_[fold].value != nullptr; }
  // Call it when a kernel has filled the fold's slot.
  void keep(std::size_t fold);

 private:
  struct Entry {
    const Resident* owner = nullptr;
    PackLayout key;
    std::shared_ptr<const Resident> value;
  };

  void place(std::size_t fold);

  const std::vector<Fold>& folds_;
  std::vector<Buffer>& slots_;
  std::vector<Entry> entries_;
};

}  // namespace kernelserve
