// Sums the duplicates among sparse rows, in float32.
#pragma once

#include <numeric>
#include <vector>

#include "core/threads.h"
#include "kernels/numbers.h"
#include "loops/loops.h"

namespace kernelserve {

inline void prefetch(Source row, Index width) {
  const Index bytes = std::min<Index>(width * item_size(row.dtype), 8 * kCacheLine);
  for (Index at = 0; at < bytes; at += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(row.data) + at);
  }
}

// Sparse rows, gathered into one group for each distinct row.
class RowGroups {
 public:
  explicit RowGroups(Index width) : width_(width) {}

  void add(const Index* rows, Index count, Source values) {
    if (entries_.empty()) entries_.reserve(count);
    for (Index at = 0; at < count; ++at) entries_.push_back({rows[at], values + at * width_});
  }

  void sort(Index height) {
    radix_sort(entries_, height);
    starts_.reserve(entries_.size() + 1);
    for (std::size_t at = 0; at < entries_.size(); ++at) {
      if (at == 0 || entries_[at].row != entries_[at - 1].row) starts_.push_back(at);
    }
    starts_.push_back(entries_.size());
  }

  Index count() const { return static_cast<Index>(starts_.size()) - 1; }
  Index row(Index group) const { return entries_[starts_[group]].row; }

  // Calls use(group, column, sum, size) for each piece of each group's sum, and soon(group) ahead.
  template <class Soon, class Use>
  void for_each_sum(const Soon& soon, const Use& use) const {
    if (count() == 0) return;
    const Index cost = ceil_div(entries_.size(), count()) * (2 * width_ + 32) * kCostPerElement;
    parallel_for(count(), cost, [&](Index begin, Index end, int) {
      float scratch[kPiece];
      for (Index group = begin; group < end; ++group) {
        if (group + kLookahead < count()) {
          prefetch(entries_[starts_[group + kLookahead]].values, width_);
          soon(group + kLookahead);
        }
        for (Index column = 0; column < width_; column += kPiece) {
          const Index size = std::min(kPiece, width_ - column);
          use(group, column, sum(group, column, size, scratch), size);
        }
      }
    });
  }

  // For rows of int64s.
  Int64 exact_sum(Index group, Index column) const {
    Int128 sum = 0;
    for (Index at = starts_[group]; at < starts_[group + 1]; ++at) {
      sum += static_cast<const Int64*>(entries_[at].values.data)[column];
    }
    return saturated(sum);
  }

 private:
  static constexpr Index kPiece = 2048;  // of a row, summed at a time
  // Rows lie anywhere in memory, so they are asked for this many ahead of their turn.
  static constexpr Index kLookahead = 4;

  struct Entry {
    Index row;
    Source values;
  };

  // Stable, so that duplicates are always added in the order in which they were sent.
  static void radix_sort(std::vector<Entry>& entries, Index height) {
    const int bits = entries.size() < 2048 ? 8 : 11;
    std::vector<Entry> sorted(entries.size());
    for (int shift = 0; shift < 63 && (height - 1) >> shift > 0; shift += bits) {
      const auto digit = [&](const Entry& entry) { return entry.row >> shift & ((1 << bits) - 1); };
      std::vector<Index> starts((1 << bits) + 1);
      for (const Entry& entry : entries) ++starts[digit(entry) + 1];
      std::partial_sum(starts.begin(), starts.end(), starts.begin());
      for (const Entry& entry : entries) sorted[starts[digit(entry)]++] = entry;
      entries.swap(sorted);
    }
  }

  Source sum(Index group, Index column, Index size, float* scratch) const {
    const Entry *entry = &entries_[starts_[group]], *end = entries_.data() + starts_[group + 1];
    if (entry + 1 == end) return entry->values + column;
    loops().convert(entry->values + column, floats(scratch), size);
    while (++entry < end)
      loops().axpy(1, entry->values + column, floats(scratch), floats(scratch), size);
    return floats(scratch);
  }

  Index width_;
  std::vector<Entry> entries_;
  std::vector<Index> starts_;
};

}  // namespace kernelserve
