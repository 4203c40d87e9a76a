#include "core/folding.h"

#include <cstring>

namespace kernelserve {
namespace {

// These start the parts of a key. No layout of a pack starts with a negative number.
constexpr Index kDigest = -1, kConstant = -2, kLiteral = -3;

void append(PackLayout& key, Index kind, const char* data, Index bytes) {
  key.insert(key.end(), {kind, bytes});
  const std::size_t start = key.size();
  key.resize(start + ceil_div(bytes, sizeof(Index)));
  if (bytes > 0) std::memcpy(&key[start], data, bytes);
}

}  // namespace

// The store has one resident for each content, so its serial number stands for that content.
Folding::Folding(const std::vector<Fold>& folds, std::vector<Buffer>& slots)
    : folds_(folds), slots_(slots), entries_(folds.size()) {
  for (std::size_t fold = 0; fold < folds.size(); ++fold) {
    Entry& entry = entries_[fold];
    append(entry.key, kDigest, folds[fold].digest.data(), folds[fold].digest.size());
    for (const int source : folds[fold].sources) {
      const Buffer& buffer = slots[source];
      if (!buffer.resident) {
        append(entry.key, kLiteral, buffer.data, buffer.bytes);
        continue;
      }
      if (buffer.resident->is_variable()) throw std::logic_error("a variable cannot be folded");
      entry.key.insert(entry.key.end(), {kConstant, buffer.resident->serial()});
      if (!entry.owner || buffer.bytes > entry.owner->bytes()) entry.owner = buffer.resident;
    }
    if (!entry.owner) throw std::logic_error("a fold needs a resident source");
    entry.value = entry.owner->folded(entry.key);
    place(fold);
  }
}

void Folding::keep(std::size_t fold) {
  Entry& entry = entries_[fold];
  // Equal steps that came earlier in this run may have made it meanwhile.
  if (!entry.value) entry.value = entry.owner->folded(entry.key);
  if (!entry.value) entry.value = entry.owner->keep(entry.key, slots_[folds_[fold].slot].block);
  place(fold);
}

void Folding::place(std::size_t fold) {
  if (const Resident* value = entries_[fold].value.get()) {
    slots_[folds_[fold].slot] = {value->data(), value->bytes(), value->block(), value};
  }
}

}  // namespace kernelserve
