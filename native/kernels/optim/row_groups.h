// Sums the duplicates among sparse rows.
#pragma once

#include <numeric>
#include <vector>

#include "core/threads.h"
#include "kernels/numbers.h"
#include "microkernels/microkernels.h"

namespace kernelserve {

inline void prefetch(Source row, Index width) {
  const Index bytes = std::min<Index>(width * item_size(row.dtype), 8 * kCacheLine);
  for (Index at = 0; at < bytes; at += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(row.data) + at);
  }
}

// out = alpha * x + y, computed in T. out may be y.
template <class T>
void axpy(T alpha, Source x, Source y, Target out, Index count) {
  if constexpr (std::is_same_v<T, float>) {
    microkernels().axpy(alpha, x, y, out, count);
  } else {
    constexpr Index kPiece = 512;
    T left[kPiece], right[kPiece];
    for (Index at = 0; at < count; at += kPiece) {
      const Index size = std::min(kPiece, count - at);
      const T *xs = read_as(x + at, size, left), *ys = read_as(y + at, size, right);
      for (Index i = 0; i < size; ++i) right[i] = alpha * xs[i] + ys[i];
      store(right, out + at, size);
    }
  }
}

// Sparse rows, gathered into one group for each distinct row.
class RowGroups {
 public:
  explicit RowGroups(Index width) : width_(width) {}

  void add(const Index* rows, Index count, Source values) {
    if (entries_.empty()) entries_.reserve(count);
    in_stages(count, kStage, [&](Index at, Index end) {
      for (; at < end; ++at) entries_.push_back({rows[at], values + at * width_});
    });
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
  // The sums are made in T.
  template <class T = float, class Soon, class Use>
  void for_each_sum(const Soon& soon, const Use& use) const {
    if (count() == 0) return;
    const Index cost = ceil_div(entries_.size(), count()) * (2 * width_ + 32) * kCostPerElement;
    parallel_rows(count(), cost, [&](Index begin, Index end, int) {
      T scratch[kPiece];
      for (Index group = begin; group < end; ++group) {
        if (group + kLookahead < count()) {
          prefetch(entries_[starts_[group + kLookahead]].values, width_);
          soon(group + kLookahead);
        }
        in_stages(width_, kStage, [&](Index column, Index last) {
          for (; column < last; column += kPiece) {
            const Index size = std::min(kPiece, width_ - column);
            use(group, column, sum(group, column, size, scratch), size);
          }
        });
      }
    });
  }

  // Sums the groups of int64 rows.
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
      in_stages(entries.size(), kStage, [&](Index at, Index end) {
        for (; at < end; ++at) ++starts[digit(entries[at]) + 1];
      });
      std::partial_sum(starts.begin(), starts.end(), starts.begin());
      in_stages(entries.size(), kStage, [&](Index at, Index end) {
        for (; at < end; ++at) sorted[starts[digit(entries[at])]++] = entries[at];
      });
      entries.swap(sorted);
    }
  }

  template <class T>
  Source sum(Index group, Index column, Index size, T* scratch) const {
    const Entry *entry = &entries_[starts_[group]], *end = entries_.data() + starts_[group + 1];
    if (entry + 1 == end) return entry->values + column;
    const Target total{kDType<T>, scratch};
    microkernels_for<T>().convert(entry->values + column, total, size);
    in_stages(end - entry - 1, kStage / kPiece, [&](Index at, Index last) {
      for (; at < last; ++at) axpy<T>(1, entry[at + 1].values + column, total, total, size);
    });
    return total;
  }

  Index width_;
  std::vector<Entry> entries_;
  std::vector<Index> starts_;
};

}  // namespace kernelserve
